import json
import shutil

import numpy as np
import pytest
import torch
from conftest import TOY_RECIPE, TOY_TASK, read_jsonl, toy_rows, write_jsonl
from sklearn.metrics import f1_score

import compare_reasons
import grid
import scale
import train
from answers import Key
from predict import FinSent, RowError, Task


@pytest.fixture
def trained(monkeypatch):
    """The arguments and rows of each training run, as it starts."""
    calls, real = [], train.train

    def record(args):
        calls.append((args, read_jsonl(args.train[0].read_text())))
        real(args)

    monkeypatch.setattr(train, "train", record)
    return calls


@pytest.fixture
def files(tmp_path):
    def rows(count, seed):
        return [row | {"lang": ("en", "hi")[row["id"] % 2]} for row in toy_rows(count, seed)]

    (tmp_path / "task.json").write_text(json.dumps(TOY_TASK))
    write_jsonl(tmp_path / "test.jsonl", rows(24, 1))
    return [write_jsonl(tmp_path / "train.jsonl", rows(96, 0)), "--task", tmp_path / "task.json", "--resamples", 50]


@pytest.fixture
def run(files, tmp_path, capsys):
    def run(script, *options, extra=()):
        script.main([*map(str, [*files, "--out", tmp_path / "out", *options, "--", *TOY_RECIPE, *extra])])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in options else printed

    return run


def test_the_comparison_averages_seeds_and_resumes(run, trained, tiny_encoder, tmp_path):
    options = ["--base", tiny_encoder, "--test", tmp_path / "test.jsonl", "--seeds", 0, 1, "--by", "lang"]
    options += ["--train-where", "lang=en", "--limit", 16]
    report = run(compare_reasons, *options, "--json", extra=["--epochs", 2])
    arms = ["none", "positive", "both"]
    assert [(args.seed, args.reasons) for args, _ in trained] == [(seed, arm) for seed in (0, 1) for arm in arms]
    assert all(rows == trained[0][1] and [row["lang"] for row in rows] == ["en"] * 16 for _, rows in trained)
    assert report["rows"] == {"all": 24, "lang=en": 12, "lang=hi": 12} and list(report["readers"]) == ["head"]

    def hindi(arm):
        rows = [row for path in tmp_path.glob(f"out/{arm}-*/head-*") for row in read_jsonl(path.read_text())]
        return np.mean([r["aspects"]["mood"]["label"] == r["labels"]["mood"] for r in rows if r["lang"] == "hi"])

    both = report["readers"]["head"]["lang=hi"]["both"]
    assert both["scores"]["overall"]["accuracy"]["value"] == pytest.approx(hindi("both"))
    assert both["gain"]["overall"]["accuracy"]["value"] == pytest.approx(hindi("both") - hindi("none"))

    shutil.rmtree(tmp_path / "out" / "both-seed1")
    assert run(compare_reasons, *options, "--json", extra=["--epochs", 2]) == report
    printed = run(compare_reasons, *options, "--where", "lang=en", "--metric", "accuracy", extra=["--epochs", 2])
    english = report["readers"]["head"]["lang=en"]["both"]["scores"]["overall"]["accuracy"]["value"]
    assert f"| all | 12 | both | {english:.3f} [" in printed
    with pytest.raises(ValueError, match="other rows or settings"):
        run(compare_reasons, *options, extra=["--epochs", 3])
    assert len(trained) == 7


def test_a_gain_is_paired_and_is_a_mean_over_seeds():
    task = Task(["x", "y"], ["a"])
    key = Key([{"text": str(at), "labels": {"a": "x"}} for at in range(20)], task)

    def right_on(*spans):
        right = [at for span in spans for at in span]
        return key.mark([r | {"aspects": {"a": {"label": "yx"[at in right]}}} for at, r in enumerate(key.rows)])

    halves = [right_on(range(10)), right_on(range(10, 20))]
    arms = compare_reasons.compare({"none": halves, "both": [right_on(range(20))] * 2}, np.ones(20, bool), 100)
    assert arms["both"]["gain"]["overall"]["accuracy"] == pytest.approx({"value": 0.5, "low": 0.5, "high": 0.5})


def test_a_decoder_is_also_scored_by_its_label_words(run, trained, tiny_decoder, tmp_path):
    options = ["--base", tiny_decoder, "--test", tmp_path / "test.jsonl", "--seeds", 0, "--limit", 8, "--json"]
    report = run(compare_reasons, *options, extra=["--no-nf4", "--epochs", 1])
    assert list(report["readers"]) == ["head", "label word"] and all(args.label_words for args, _ in trained)

    model = FinSent.from_pretrained(tmp_path / "out" / "none-seed0" / "model", device="cpu")

    @torch.no_grad()
    def likelihood(row, words):
        prompt, ending = list(model.encoder.encode(row).windows[0].ids), model.encoder.ids(words)
        labels = torch.tensor([[-100] * len(prompt) + ending])
        return -model.network.model(torch.tensor([prompt + ending]), labels=labels).loss * len(ending)

    for row in toy_rows(8):
        first, second = (cell["label"] for cell in grid.read_label_words(model, row)["aspects"].values())
        assert first == max(TOY_TASK["classes"], key=lambda name: likelihood(row, f" {name}"))
        assert second == max(TOY_TASK["classes"], key=lambda name: likelihood(row, f" {first}; {name}"))


def test_joined_reasons_keep_only_the_rows_that_they_cover(tmp_path):
    rows, path = toy_rows(4), tmp_path / "reasons.jsonl"
    write_jsonl(path, [{"id": 3, "why": "a", "why_not": "b"}, {"id": 1, "why_not": "c"}, {"id": 9, "why": "d"}])
    expected = [rows[1] | {"why_not": "c"}, rows[3] | {"why": "a", "why_not": "b"}]
    assert compare_reasons.join_reasons(rows, [path]) == expected
    for given, paths, message in ((rows, [path] * 2, "reasons"), (rows * 2, [path], "rows"), (rows[:1], [path], "no")):
        with pytest.raises(RowError, match=message):
            compare_reasons.join_reasons(given, paths)


@pytest.mark.parametrize(
    ("options", "extra", "message"),
    [
        (["--where", "lang=fr"], [], "no training row has lang=fr"),
        (["--by", "sauce"], [], "no row of the key has 'sauce'"),
        ([], ["--seed", 0], "--seed cannot be passed on"),
        ([], ["--reasons", "both"], "--reasons cannot be passed on"),
    ],
)
def test_bad_settings_are_refused_before_any_training(run, trained, tiny_encoder, tmp_path, options, extra, message):
    with pytest.raises(ValueError, match=message):
        run(compare_reasons, "--base", tiny_encoder, "--test", tmp_path / "test.jsonl", *options, extra=extra)
    assert not trained


def test_the_scaling_study(run, trained, tiny_encoder, tmp_path):
    bases = [f"{tiny_encoder} --layers 1", tiny_encoder]
    options = ["--dev", tmp_path / "test.jsonl", "--bases", *bases, "--sizes", "all", 2, "--seeds", 0]
    report = run(scale, *options, "--json")
    assert [(args.layers, len(rows)) for args, rows in trained] == [(1, 2), (None, 2), (1, 96), (None, 96)]
    assert not any(args.dev for args, _ in trained)
    rows = read_jsonl(next(tmp_path.glob(f"out/{scale.run_name(bases[0], 2, 0)}/head-*")).read_text())
    scores = [
        f1_score([r["labels"][aspect] for r in rows], [r["aspects"][aspect]["label"] for r in rows], average="macro")
        for aspect in TOY_TASK["aspects"]
    ]
    assert report["points"][0]["score"] == pytest.approx(np.mean(scores))
    assert report["chosen"]["rows"] == 96 and report["steps"][0]["gain"]["mean"]["macro_f1"]["value"] > 0
    assert (tmp_path / "out" / "scaling.png").read_bytes()[1:4] == b"PNG"
    assert "with 96 rows, the first in the table within 0.01" in run(scale, *options)
    with pytest.raises(ValueError, match="another rule"):
        run(scale, *options, "--tolerance", 0.5)
    with pytest.raises(ValueError, match="there are 96 training rows"):
        run(scale, *options, "--sizes", 97)
    assert len(trained) == 4


def test_the_rule_takes_the_first_point_near_the_best():
    scores = {("small", 1): 0.70, ("small", 2): 0.795, ("large", 1): 0.79, ("large", 2): 0.80}
    assert [scale.choose(scores, tolerance) for tolerance in (0, 0.01, 0.2)] == [
        ("large", 2),
        ("small", 2),
        ("small", 1),
    ]
