import json
import os
import random
import socket
import subprocess
import sys
import time

import numpy as np
import peft
import pytest
import torch
from conftest import ROOT, TOY_RECIPE, TOY_TASK, toy_rows, train_here, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from transformers import AutoModel

import train
from dataset import augment, crop, parse_example, plan_steps
from fused_lora import fuse
from predict import ADAPTER, MODEL_FILES, FinSent, RowError, Task
from recipe import parse_args

TASK = Task(**TOY_TASK)
FRESH = toy_rows(30, 2)


def accuracy(folder, rows=FRESH):
    outputs = FinSent.from_pretrained(folder, device="cpu").predict(rows)
    return np.mean(
        [row["aspects"][aspect]["label"] == label for row in outputs for aspect, label in row["labels"].items()]
    )


def test_train_save_load_predict(toy_model):
    assert sorted(os.listdir(toy_model)) == sorted(MODEL_FILES)
    assert accuracy(toy_model) == 1
    for row in FinSent.from_pretrained(toy_model).predict(FRESH):
        assert row["aspects"]["results"]["evidence"] == row["evidence"].get("results")


def test_peft_loads_the_adapter(toy_model, tiny_encoder):
    loaded = peft.get_peft_model_state_dict(
        peft.PeftModel.from_pretrained(AutoModel.from_pretrained(tiny_encoder), toy_model)
    )
    assert all(np.array_equal(loaded[name], array) for name, array in load_file(toy_model / ADAPTER).items())


def test_fused_layers_give_pefts_gradients(tiny_encoder):
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(AutoModel.from_pretrained(tiny_encoder, add_pooling_layer=False), config)

    def gradients():
        loss = model(torch.arange(5, 25).view(2, 10)).last_hidden_state[..., 0].square().sum()
        return torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])

    expected = gradients()
    fuse(model)
    assert sum("forward" in vars(module) for module in model.modules()) == 12
    torch.testing.assert_close(gradients(), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": {"results": "good"}}, "'results' is 'good', not one of"),
        ({"labels": {"result": "positive"}}, "unknown aspect 'result'"),
        ({"labels": None}, "no 'labels'"),
        ({"evidence": {"results": [5, 900]}}, "within the text"),
        ({"evidence": {"results": [0.5, 9]}}, "not .start, end."),
        ({"evidence": {"results": [False, True]}}, "not .start, end."),
        ({"evidence": {"results": [0, float("inf")]}}, "not .start, end."),
        ({"why": 3}, "'why' must be a string"),
        ({"company": "Halden", "labels": {"mood": "positive"}}, "not in the text"),
    ],
)
def test_rows_are_checked_before_a_model_is_loaded(tmp_path, toy_files, tiny_encoder, monkeypatch, change, message):
    monkeypatch.delattr(train, "load_base")
    rows = write_jsonl(tmp_path / "rows.jsonl", [FRESH[0], FRESH[1] | change])
    with pytest.raises(RowError, match=f"line 2: .*{message}"):
        train_here(rows, *toy_files, "--base", tiny_encoder, "--out", tmp_path / "out")


@given(st.sampled_from([str.upper, str.title, " {} ".format]), st.sampled_from(TOY_TASK["classes"]))
def test_labels_and_evidence_may_be_written_as_a_table_writes_them(spell, label):
    row = {"company": "Norvik", "text": "Norvik won.", "labels": {"mood": spell(label)}}
    example = parse_example(row | {"evidence": {"mood": [0.0, 11.0]}}, Task(**TOY_TASK), 0)
    assert example.targets[-1].tolist() == [name == label for name in TOY_TASK["classes"]]
    assert repr(example.evidence) == "{1: (0, 11)}"


def test_classes_that_differ_only_in_case_stay_apart():
    task = Task(classes=["Aa", "AA"], aspects=["rating"])
    assert parse_example({"text": "Up.", "labels": {"rating": "AA"}}, task, 0).targets.tolist() == [[0, 1]]
    with pytest.raises(RowError, match="not one of"):
        parse_example({"text": "Up.", "labels": {"rating": "aa"}}, task, 0)


def test_nothing_is_overwritten_unasked(tmp_path, toy_model, toy_files):
    with pytest.raises(FileExistsError, match="--overwrite"):
        train_here(*toy_files, "--out", toy_model)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="notes.txt"):
        train_here(*toy_files, "--out", tmp_path, "--overwrite")


def test_going_on_from_a_model_with_partial_labels(tmp_path, toy_model):
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [row | {"labels": {"mood": row["labels"]["mood"]}} for row in FRESH[:4]]
    )
    for extra in ([], ["--overwrite"]):
        train_here(rows, "--init", toy_model, "--out", tmp_path / "out", "--precision", "fp32", *extra)
    assert accuracy(tmp_path / "out") == 1
    assert (tmp_path / "out" / ADAPTER).read_bytes() != (toy_model / ADAPTER).read_bytes()


def test_a_student_learns_from_predictions_alone(tmp_path, toy_model, toy_files, tiny_encoder):
    taught = FinSent.from_pretrained(toy_model).predict({"company": "Norvik", "text": r["text"]} for r in toy_rows(96))
    rows = write_jsonl(tmp_path / "rows.jsonl", taught)
    train_here(rows, *toy_files[1:], *TOY_RECIPE, "--distil", 1, "--base", tiny_encoder, "--out", tmp_path / "out")
    assert accuracy(tmp_path / "out") == 1


def test_a_killed_run_resumes_to_the_same_weights(tmp_path, toy_model, toy_files, tiny_encoder, capsys):
    args = [*toy_files, *TOY_RECIPE, "--base", tiny_encoder, "--max-tokens", 32, "--out", tmp_path / "out"]
    with subprocess.Popen([sys.executable, ROOT / "train.py", *map(str, args), "--save-every", "0"]) as process:
        while process.poll() is None and not (tmp_path / "out.checkpoint").exists():
            time.sleep(0.002)
        process.kill()
    assert not (tmp_path / "out").exists()
    with pytest.raises(ValueError, match="other rows or settings"):
        train_here(*args, "--seed", 1)
    train_here(*args)
    assert "resuming at step" in capsys.readouterr().err and not (tmp_path / "out.checkpoint").exists()
    assert (tmp_path / "out" / ADAPTER).read_bytes() == (toy_model / ADAPTER).read_bytes()


def test_two_processes_train_the_same_model_as_one(tmp_path, toy_files, tiny_encoder):
    args = [*toy_files, *TOY_RECIPE, "--epochs", 1, "--base", tiny_encoder, "--out"]
    train_here(*args, tmp_path / "one")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # As two machines would, each with its own launcher.
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", 2, "--num_machines", 2]
    launch += ["--multi_gpu", "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    environment = os.environ | {
        "ACCELERATE_USE_CPU": "true",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    commands = [[*launch, "--machine_rank", rank, ROOT / "train.py", *args, tmp_path / "two"] for rank in (0, 1)]
    processes = [subprocess.Popen(list(map(str, c)), env=environment, stderr=subprocess.PIPE) for c in commands]
    logs = [process.communicate(timeout=300)[1].decode() for process in processes]
    assert "2 processes" in logs[0] and [process.returncode for process in processes] == [0, 0], logs
    one, two = (load_file(tmp_path / name / ADAPTER) for name in ("one", "two"))
    assert all(np.allclose(one[name], two[name], atol=2e-3) for name in one)


def test_a_decoder_gets_the_reference_recipe(toy_files, tiny_decoder):
    recipe = train.prepare(parse_args([*map(str, toy_files), "--base", str(tiny_decoder), "--out", "unused"])).recipe
    assert (recipe.nf4, recipe.rank, recipe.alpha, recipe.dropout) == (True, 16, 32, 0.05)
    assert (recipe.lr, recipe.epochs, recipe.batch_size, recipe.max_tokens) == (1e-4, 2, 16, 1024)


@pytest.mark.filterwarnings("error:.*autograd kernel")
def test_qwen3_in_nf4_learns_and_explains(tmp_path, toy_files, tiny_decoder):
    options = ["--reasons", "both", "--epochs", 20, "--rank", 8, "--alpha", 16, "--micro-batch", 16]
    train_here(*toy_files, *TOY_RECIPE, *options, "--base", tiny_decoder, "--out", tmp_path / "out")
    model = FinSent.from_pretrained(tmp_path / "out", device="cpu")
    assert model.network.model.is_loaded_in_4bit and accuracy(tmp_path / "out") == 1
    row = next(row for row in FRESH if "fell" in row["text"])
    (explained,) = model.predict([row], explain=True)
    assert explained["explanation"]["why"].startswith("because profit fell")
    assert explained["explanation"].keys() == {"why", "why_not"}
    model.recent.clear()
    assert model.predict([row | {"why": "because profit rose"}])[0]["aspects"] == explained["aspects"]


def test_a_decoders_head_never_sees_the_reasons(toy_files, tiny_decoder):
    args = [*toy_files, "--base", tiny_decoder, "--no-nf4", "--reasons", "both", "--out", "unused"]
    job = train.prepare(parse_args(list(map(str, args))))
    encoder = train.RowEncoder(job.task, job.base, None)
    learner = train.build_learner(job, encoder, torch.device("cpu"), torch.float32).eval()
    windows = encoder.encode(FRESH[0]).windows
    with_reasons, without = (learner.run(windows, [tail])[1] for tail in (encoder.ids("why because up"), []))
    torch.testing.assert_close(with_reasons, without)


def test_an_encoder_learns_with_reasons_and_no_company(tmp_path, toy_files, tiny_encoder):
    (tmp_path / "task.json").write_text(json.dumps({name: TOY_TASK[name] for name in ("classes", "aspects")}))
    rows = write_jsonl(tmp_path / "rows.jsonl", [row | {"evidence": None} for row in toy_rows(96)])
    args = [rows, "--task", tmp_path / "task.json", *TOY_RECIPE, "--base", tiny_encoder, "--reasons", "both"]
    train_here(*args, "--out", tmp_path / "out")
    (row,) = FinSent.from_pretrained(tmp_path / "out").predict([{"text": "Norvik profit fell on Monday."}])
    assert row.keys() == {"text", "model", "aspects"} and row["aspects"]["mood"].keys() == {"label", "probs"}
    assert accuracy(tmp_path / "out") == 1


@given(st.lists(st.integers(1, 300), min_size=1), st.integers(1, 40), st.integers(1, 40))
def test_an_epoch_has_each_row_once_in_steps_of_the_batch_size(lengths, batch_size, micro_batch):
    steps = [sum(step, []) for step in plan_steps(lengths, batch_size, min(micro_batch, batch_size), random.Random(0))]
    assert sorted(sum(steps, [])) == list(range(len(lengths))) and max(map(len, steps)) <= batch_size


def test_cropping_keeps_the_first_mention_and_the_evidence():
    text = "It rained. Norvik met. Halden met. Profit fell. It was mild. Norvik left."
    row = {"company": "Norvik", "text": text, "labels": {"results": "negative", "mood": "no signal"}}
    example = parse_example(row | {"evidence": {"results": [35, 47]}}, TASK, 0)
    crops = [crop(example, TASK, random.Random(seed)) for seed in range(60)]
    assert {new.row["text"] for new in crops} == {text[start:end] for start in (0, 11) for end in (47, 60, None)}
    assert {new.row["text"][slice(*new.evidence[0])] for new in crops} == {"Profit fell."}
    # A signal with no evidence could lie in any sentence.
    assert all(crop(parse_example(row, TASK, 0), TASK, random.Random(seed)).row == row for seed in range(20))


def test_frozen_layers_stay_as_the_base_has_them(tmp_path, toy_files, tiny_encoder):
    args = [*toy_files, *TOY_RECIPE, "--epochs", 1, "--base", tiny_encoder, "--out", tmp_path / "out", "--frozen"]
    with pytest.raises(ValueError, match="none of the 2 layers"):
        train_here(*args, 2)
    train_here(*args, 1)
    ups = {name: array for name, array in load_file(tmp_path / "out" / ADAPTER).items() if "lora_B" in name}
    assert len(ups) == 12 and all(array.any() == (".1." in name) for name, array in ups.items())


def test_augmenting_keeps_the_evidence_on_its_sentence():
    example = parse_example(next(row for row in FRESH if "fell" in row["text"]), TASK, 0)
    other = parse_example(FRESH[0] | {"company": "Halden", "text": "Halden profit rose.", "evidence": None}, TASK, 0)
    varied = [augment(example, [other, example], random.Random(seed)) for seed in range(400)]
    assert len({new.row["text"] for new in varied}) >= 6
    assert {new.row["text"][slice(*new.evidence[0])].lower().rstrip(".") for new in varied} == {
        "norvik profit fell on monday"
    }
