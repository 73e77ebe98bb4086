"""The committed weights: the behaviour that users count on, and the ways to install them."""

import json
import os
import random
import subprocess
import sys

import pytest
import yaml
from conftest import ROOT, read_jsonl

from predict import FinSent

CASES = read_jsonl((ROOT / "tests" / "behaviour.jsonl").read_bytes())
EXAMPLES = read_jsonl((ROOT / "examples" / "input.jsonl").read_bytes())
OVERALL = "overall company sentiment"


def cells(model, company, text, **more):
    return model.predict([{"company": company, "text": text, **more}])[0]["aspects"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['id']} {case['kind']}")
def test_behaviour(shipped, case):
    (row,) = shipped.predict([case])
    assert {aspect: row["aspects"][aspect]["label"] for aspect in case["labels"]} == case["labels"]
    assert row["mentioned"] == (case["kind"] != "absent company")


def test_each_label_has_its_own_evidence(shipped):
    (row,) = shipped.predict(EXAMPLES[:1])
    results, outlook = row["aspects"]["financial performance"], row["aspects"]["outlook and expectations"]
    assert (results["label"], results["evidence"]) == ("positive", [0, 40])
    assert (outlook["label"], outlook["evidence"]) == ("negative", [41, len(row["text"])])
    assert results["score"] == pytest.approx(results["probs"]["positive"] - results["probs"]["negative"])
    assert row["aspects"]["operations, supply, and capacity"]["evidence"] is None


def test_the_name_and_its_form_make_no_difference(shipped):
    expected = cells(shipped, "Norvik", "Norvik's profit fell.")[OVERALL]["probs"]
    for company, written in [("Apple Inc.", "Apple"), ("NESTLE SA", "Nestlé"), ("Triumph Success", "Triumph Success")]:
        assert cells(shipped, company, f"{written}’s profit\r\nfell.")[OVERALL]["probs"] == expected
    assert cells(shipped, "Alphabet", "Google's profit fell.", aliases=["Google"])[OVERALL]["probs"] == expected


@pytest.mark.parametrize("case", [str.upper, str.lower, str.title])
def test_a_headline_reads_the_same_in_any_case(shipped, case):
    found = cells(shipped, "Norvik", case("Norvik profit plunges 40%"))
    assert found["financial performance"]["label"] == found[OVERALL]["label"] == "negative"


def test_a_row_does_not_depend_on_its_neighbours(shipped):
    rng = random.Random(0)
    words = "profit sales orders output rose fell doubled stalled".split()
    rows = [{"company": "Norvik", "text": "Norvik " + " ".join(rng.choices(words, k=3))} for _ in range(30)] + EXAMPLES
    together = shipped.predict(rows)
    for row, expected in zip(rows, together, strict=True):
        shipped.recent.clear()
        assert shipped.predict([row]) == [expected]


def test_int8_gives_the_float32_labels(shipped):
    exact = FinSent.from_pretrained(device="cpu", int8=False).predict(EXAMPLES)
    for fast_row, exact_row in zip(shipped.predict(EXAMPLES), exact, strict=True):
        for aspect, cell in fast_row["aspects"].items():
            assert cell["probs"] == pytest.approx(exact_row["aspects"][aspect]["probs"], abs=0.08)


def test_the_card_describes_these_weights(shipped):
    _, front, card = (ROOT / "README.md").read_text("utf-8").split("---\n", 2)
    assert yaml.safe_load(front)["model-index"][0]["results"]
    shown = json.loads(card.split("```json\n")[1].split("```")[0])
    (row,) = shipped.predict(EXAMPLES[:1])
    assert shown["model"] == row["model"]
    assert [cell["label"] for cell in shown["aspects"].values()] == [c["label"] for c in row["aspects"].values()]


def test_an_install_works_offline_outside_the_checkout(shipped, tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", tmp_path, ROOT], check=True)
    assert not list(tmp_path.rglob("models")) and not list(tmp_path.rglob("train.py"))
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [tmp_path / "bin" / "finsent", ROOT / "examples" / "input.jsonl", "--device", "cpu"]
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, check=True)
    assert read_jsonl(result.stdout) == shipped.predict(EXAMPLES) and result.stderr == b""
