import json
import random

import numpy as np
import pytest
from conftest import TOY_TASK, run_script, toy_rows, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

import evaluate
from answers import Key, subset
from metrics import Cells, bootstrap, classwise_ece, macro_f1, summarise
from predict import RowError, Task
from score_tables import plain

TASK = Task(**TOY_TASK)
CLASSES = TASK.classes


def answer(row, *labels, **extra):
    labels = labels or row["labels"].values()
    return row | {"aspects": {a: {"label": label, **extra} for a, label in zip(TASK.aspects, labels, strict=True)}}


def noisy(rows, wrong, seed=0):
    rng = random.Random(seed)
    return [answer(row, *rng.choices(CLASSES, k=2)) if rng.random() < wrong else answer(row) for row in rows]


def distinct_rows(count):
    return [row | {"text": f"{row['text']} Item {row['id']}."} for row in toy_rows(count)]


def flat(units, truth, guess, probs=None):
    probs = np.full((len(truth), 3), np.nan) if probs is None else np.array(probs)
    return Cells(np.array(units), np.array(truth), np.array(guess), probs, np.full(len(truth), np.nan))


@pytest.fixture
def run(tmp_path, capsys):
    (tmp_path / "task.json").write_text(json.dumps(TOY_TASK))

    def run(key, *options, markdown=False, **systems):
        named = [f"{name}={write_jsonl(tmp_path / f'{name}.jsonl', rows)}" for name, rows in systems.items()]
        argv = [write_jsonl(tmp_path / "key.jsonl", key), *named, "--task", tmp_path / "task.json", "--resamples", 200]
        evaluate.main([*map(str, [*argv, *options]), *["--json"] * (not markdown)])
        printed = capsys.readouterr().out
        return printed if markdown else json.loads(printed)

    return run


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=1), st.lists(st.integers(1, 4), min_size=3, max_size=3))
def test_weighted_macro_f1_is_scikit_learns_on_the_repeated_cells(cells, weights):
    units, truth, guess = np.array(cells).T
    repeats = np.array(weights)[units]
    expected = f1_score(truth.repeat(repeats), guess.repeat(repeats), average="macro")
    assert macro_f1(flat(units, truth, guess), 3)(np.array([weights])) == pytest.approx([expected])


@given(st.integers(0, 1000), st.integers(1, 6))
def test_ece_is_the_mean_gap_over_ten_equal_bins_and_the_classes(seed, per_bin):
    rng, count = np.random.default_rng(seed), 10 * per_bin
    probs, truth = rng.dirichlet([1, 1, 1], count), rng.integers(0, 3, count)
    gaps = [
        abs(probs[part, index].mean() - (truth[part] == index).mean())
        for index in range(3)
        for part in np.split(probs[:, index].argsort(), 10)
    ]
    measure = classwise_ece(flat(range(count), truth, truth, probs), count)
    assert measure(np.ones((1, count))) == pytest.approx([np.mean(gaps)])


def test_tied_probabilities_are_not_binned_by_row_order():
    truth = [0] * 20 + [1] * 20
    assert classwise_ece(flat([0] * 40, truth, truth, [[0.5, 0.5, 0]] * 40), 1)(np.ones((1, 1))) == pytest.approx([0])


def test_the_interval_is_the_binomial_one_and_copies_of_a_passage_do_not_narrow_it():
    rows = distinct_rows(400)
    predictions = noisy(rows, 0.5)

    def accuracy(copies):
        key = Key([row | {"id": f"{row['id']}-{n}"} for row in rows for n in range(copies)], TASK)
        cells = key.mark([row | {"id": f"{row['id']}-{n}"} for row in predictions for n in range(copies)])
        return summarise(bootstrap(cells))["overall"]["accuracy"]

    once = accuracy(1)
    assert once["high"] - once["low"] == pytest.approx(3.92 * (once["value"] * (1 - once["value"]) / 400) ** 0.5, 0.1)
    assert accuracy(3) == pytest.approx(once)


def test_a_group_is_resampled_as_one(run):
    rows = [row | {"group": row["id"] // 4} for row in distinct_rows(12)]
    assert run(rows, a=noisy(rows, 0))["units"] == 3


def test_scores_details_and_slices_are_scikit_learns(run):
    rows = [row | {"lang": "en" if row["id"] % 3 else "hi"} for row in distinct_rows(60)]
    predictions = noisy(rows, 0.5)
    report = run(rows, "--by", "lang", a=predictions)

    def expected(aspect, kept, **options):
        return f1_score([r["labels"][aspect] for r in kept], [r["aspects"][aspect]["label"] for r in kept], **options)

    for group, aspect in (("aspects", "results"), ("overall", "mood")):
        macro = pytest.approx(expected(aspect, predictions, average="macro"))
        assert report["scores"]["a"][group]["macro_f1"]["value"] == macro
        assert report["details"]["a"]["by_aspect"][aspect] == macro
        by_class = [own["f1"] for own in report["details"]["a"]["by_class"][group].values()]
        assert by_class == pytest.approx(expected(aspect, predictions, labels=CLASSES, average=None))
        hindi = report["slices"]["lang"]["hi"]["scores"]["a"][group]["macro_f1"]["value"]
        assert hindi == pytest.approx(expected(aspect, predictions[::3], average="macro"))


def test_aspects_are_pooled_and_unlabelled_cells_are_left_out():
    task = Task(["x", "y"], ["a", "b", "c"])
    rows = [{"text": "1", "labels": {"a": "x", "b": "y"}}, {"text": "2", "labels": {"a": "x"}}]
    cells = Key(rows, task).mark([row | {"aspects": dict.fromkeys("abc", {"label": "x"})} for row in rows])
    scores = {name: values[0] for name, values in bootstrap(cells, 0).items()}
    assert scores == pytest.approx({("aspects", "macro_f1"): (0.8 + 0) / 2, ("aspects", "accuracy"): 2 / 3})


def test_differences_are_paired(run):
    rows = distinct_rows(80)
    report = run(rows, a=noisy(rows, 0.5), same=noisy(rows, 0.5)[::-1], right=noisy(rows, 0))
    own = report["scores"]["a"]["overall"]["macro_f1"]
    assert own["low"] < own["value"] < own["high"]
    assert report["differences"]["a minus same"]["overall"]["macro_f1"] == {"value": 0, "low": 0, "high": 0}
    behind = report["differences"]["a minus right"]["overall"]["macro_f1"]
    assert behind == pytest.approx({end: value - 1 for end, value in own.items()})


@given(st.permutations(range(12)), st.sampled_from(["unique", "repeated", "absent"]))
def test_rows_pair_in_any_order_whatever_their_ids(order, ids):
    rows = [row | {"id": {"unique": row["id"], "repeated": 7, "absent": None}[ids]} for row in distinct_rows(12)]
    rows[1] |= {"text": rows[0]["text"], "company": "Halden"}
    cells = Key(rows, TASK).mark([answer(rows[at]) for at in order])
    assert (cells.guess == cells.truth).all()


def test_an_id_and_cells_are_enough(run):
    rows = distinct_rows(9)
    bare = [{"id": str(row["id"]), "aspects": answer(row)["aspects"]} for row in rows[::-1]]
    assert run(rows, a=bare)["scores"]["a"]["overall"]["accuracy"]["value"] == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda row: [], "id 0 has no prediction"),
        (lambda row: [row, row], "id 0 is repeated"),
        (lambda row: [row, row | {"id": "new"}], "id 'new' is not in the key"),
        (lambda row: [row | {"text": "Other news."}], "id 0 has another 'text'"),
        (lambda row: [row | {"text": row["text"].replace("Item ", "Item\xa0")}], r"Item 0.' against '.*Item.xa00"),
        (lambda row: [row | {"company": "Halden"}], "id 0 has another 'company'"),
        (lambda row: [{"line": 1, "id": 0, "error": "too long"}], "line 1: the system failed on it: too long"),
        (lambda row: [row | {"aspects": None}], "no 'aspects'"),
        (lambda row: [row | {"aspects": {"mood": {"label": "positive"}}}], "id 0 has no cell for 'results'"),
        (lambda row: [row | {"aspects": {"mood": "positive"}}], "must be an object"),
        (lambda row: [answer(row, "neutral", "neutral")], "'results' is 'neutral', not one of"),
        (lambda row: [answer(row, probs=dict.fromkeys(CLASSES, 0.9))], "needs 'probs'"),
        (lambda row: [answer(row, probs=dict.fromkeys(CLASSES, 1 / 3))], "id 1 has no probs"),
        (lambda row: [answer(row, evidence="0-5")], "not .start, end."),
        (lambda row: [[row]], "not a JSON object"),
    ],
)
def test_a_row_that_does_not_pair_is_an_error(run, spoil, message):
    rows = distinct_rows(4)
    first, *rest = noisy(rows, 0)
    with pytest.raises(RowError, match=message):
        run(rows, a=[*spoil(first), *rest])


def test_a_system_may_label_only_the_last_aspect(run):
    rows = distinct_rows(9)
    report = run(rows, a=noisy(rows, 0), b=[r | {"aspects": {"mood": {"label": r["labels"]["mood"]}}} for r in rows])
    assert list(report["scores"]["b"]) == list(report["differences"]["a minus b"]) == ["overall"]


def test_the_second_labelling_is_scored_on_the_cells_that_have_one(run):
    rows = [row | {"labels": dict.fromkeys(TASK.aspects, "positive")} for row in distinct_rows(6)]
    rows[0]["second_labels"] = {"results": "positive", "mood": "positive"}
    rows[1]["second_labels"] = {"results": "positive", "mood": "negative"}
    report = run(rows, a=noisy(rows, 0))
    assert [own["accuracy"]["value"] for own in report["scores"]["second labelling"].values()] == [1, 0.5]
    assert (report["details"]["second labelling"]["cells"], report["differences"]) == (4, {})


def test_evidence_counts_right_labels_in_passages_of_several_sentences(run):
    two, one = "It rained today. Norvik won big.", "Norvik won big."
    cases = [
        (two, "positive", [17, 32]),
        (two, "positive", [16, 32]),  # The same sentence, with the space before it.
        (two, "positive", [0, 16]),
        (two, "positive", [0, 32]),
        (two, "positive", None),
        (two, "negative", [17, 32]),  # Neither this nor the next is scored.
        (one, "positive", [0, 15]),
    ]
    rows = [
        {"id": at, "company": "Norvik", "text": text, "labels": {"mood": "positive"}}
        | {"evidence": {"mood": [len(text) - len(one), len(text)]}}
        for at, (text, _, _) in enumerate(cases)
    ]
    given = [answer(row, label, label, evidence=span) for row, (_, label, span) in zip(rows, cases, strict=True)]
    report = run(rows, a=given)
    assert (report["scores"]["a"]["all"]["evidence"]["value"], report["details"]["a"]["evidence_cells"]) == (0.4, 5)


def test_a_labels_case_and_an_offsets_point_change_no_score(run):
    row = {"company": "Norvik", "text": "It rained today. Norvik won big."}
    key = [row | {"labels": {"mood": "Positive "}, "evidence": {"mood": [17.0, 32.0]}}]
    scores = run(key, a=[answer(row, "POSITIVE", "POSITIVE", evidence=[17.0, 32.0])])["scores"]["a"]
    assert scores["all"]["evidence"]["value"] == scores["overall"]["accuracy"]["value"] == 1


def test_markdown_and_plots(run, tmp_path):
    rows = [row | {"source": "a|<b>"} for row in distinct_rows(12)]
    sure = [answer(row, probs={name: float(name == row["labels"]["mood"]) for name in CLASSES}) for row in rows]
    options = ["--by", "source", "--plots", tmp_path / "plots"]
    printed = run(rows, *options, markdown=True, **{"$x^$": sure, "b": noisy(rows, 1)})
    assert "| $x^$ | 24 |" + " 1.000 [1.000, 1.000] |" * 4 in printed
    assert "| $x^$ |" + " 0.000 [0.000, 0.000] |" * 2 in printed
    assert r"| a\|\<b\> | 12 | b |" in printed
    assert [(tmp_path / "plots" / name).read_bytes()[1:4] for name in evaluate.PLOTS] == [b"PNG"] * 2
    with pytest.raises(FileExistsError, match="--overwrite"):
        run(rows, *options, a=sure)


def test_one_row_has_a_score_and_no_interval(run):
    rows = distinct_rows(1)
    assert "| a | 2 | 1.000 | 1.000 |" in run(rows, markdown=True, a=noisy(rows, 0))


def test_an_unknown_field_or_a_repeated_name_is_an_error(run):
    rows = distinct_rows(3)
    with pytest.raises(ValueError, match="no row of the key has 'sauce'"):
        run(rows, "--by", "sauce", a=noisy(rows, 0))
    with pytest.raises(ValueError, match="'out' is taken"):
        evaluate.name_systems(["one/out.jsonl", "two/out.jsonl"])


def test_the_wrong_task_is_a_plain_message(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", noisy(toy_rows(2), 0))
    result = run_script("evaluate.py", path, path, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert "--task" in result.stderr and "Traceback" not in result.stderr


@given(st.text())
def test_a_value_stays_in_its_table_cell(text):
    bare = plain(text).replace("\\\\", "")
    assert "\n" not in bare and all(bare.count(mark) == bare.count("\\" + mark) for mark in "|<[")


@given(st.integers(0, 99), st.integers(1, 30), st.integers(0, 15))
def test_subsets_are_nested_and_split_at_most_one_passage(seed, size, more):
    rows = [{"id": at, "text": str(at % 10)} for at in range(30)]
    small, large = subset(rows, size, seed), subset(rows, size + more, seed)
    assert len(small) == size and len({row["text"] for row in small}) == -(-size // 3)
    assert small == [row for row in large if row in small]
