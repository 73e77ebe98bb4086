"""The steps before a distillation: cut passages, and average the teachers."""

import pytest
from conftest import read_jsonl, run_script, write_jsonl

HELD = "Norvik said that the mill will stay shut until the spring."


def prediction(model, up, evidence, text="Norvik rose. It fell."):
    cell = {"label": "up" if up > 0.5 else "down", "probs": {"up": up, "down": 1 - up}, "score": 2 * up - 1}
    return {"company": "Norvik", "text": text, "model": model, "aspects": {"mood": cell | {"evidence": evidence}}}


def test_the_mean_takes_the_evidence_of_the_model_that_agrees(tmp_path):
    a = write_jsonl(tmp_path / "a", [prediction("a", 0.6, [0, 12])])
    b = write_jsonl(tmp_path / "b", [prediction("b", 0.1, [13, 21])])
    (row,) = read_jsonl(run_script("ensemble.py", a, b, check=True).stdout)
    assert row["model"] == "a+b"
    assert row["aspects"] == {
        "mood": {"label": "down", "probs": {"up": 0.35, "down": 0.65}, "score": -0.3, "evidence": [13, 21]}
    }


@pytest.mark.parametrize("other", [[], [prediction("b", 0.1, None, "Other text.")], [{"line": 1, "error": "bad"}]])
def test_files_of_different_rows_are_refused(tmp_path, other):
    a, b = write_jsonl(tmp_path / "a", [prediction("a", 0.6, None)]), write_jsonl(tmp_path / "b", other)
    result = run_script("ensemble.py", a, b)
    assert (result.returncode, result.stdout) == (2, b"") and result.stderr.startswith(b"error: row 1 is not")


def test_passages_name_their_company_and_hold_no_held_out_text(tmp_path):
    texts = [f"Day {n} came. Norvik grew. Halden shrank. Nothing else did. {HELD} It rained." for n in range(30)]
    articles = write_jsonl(tmp_path / "articles", [{"text": text} for text in [*texts, "Norvikson grew."]])
    companies = write_jsonl(tmp_path / "companies", [{"company": "Norvik"}, {"company": "Halden"}])
    held = write_jsonl(tmp_path / "held", [{"text": HELD.upper()}])
    result = run_script("cut_passages.py", articles, "--companies", companies, "--hold-out", held, check=True)
    rows = read_jsonl(result.stdout)
    assert {row["company"] for row in rows} == {"Norvik", "Halden"}
    assert len({(row["company"], row["text"]) for row in rows}) == len(rows) > 10
    for row in rows:
        assert f"{row['company']} " in row["text"] and "mill" not in row["text"]
        assert any(row["text"] in text for text in texts)
