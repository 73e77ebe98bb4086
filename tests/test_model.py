"""Loading a model, and the Python API."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT, toy_rows

from predict import ADAPTER, CONFIG, HEAD, MODEL_FILES, TASK, FinSent, ModelError, RowError


def shares(rows):
    return np.array([[list(cell["probs"].values()) for cell in row["aspects"].values()] for row in rows])


@pytest.fixture
def copy(toy_model, tmp_path):
    return shutil.copytree(toy_model, tmp_path / "model")


@pytest.mark.parametrize("name", MODEL_FILES)
def test_a_missing_or_damaged_file_is_an_error(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-40])
    with pytest.raises(ModelError):
        FinSent.from_pretrained(copy)
    (copy / name).unlink()
    with pytest.raises(ModelError, match=f"has no {name}"):
        FinSent.from_pretrained(copy)


@pytest.mark.parametrize("name", [ADAPTER, HEAD, CONFIG, TASK])
def test_another_models_file_is_an_error(copy, pytestconfig, name):
    shutil.copy(pytestconfig.rootpath / name, copy)
    with pytest.raises(ModelError, match="not trained with"):
        FinSent.from_pretrained(copy)


def test_a_newer_format_is_refused(copy):
    (copy / TASK).write_text(json.dumps(json.loads((copy / TASK).read_text()) | {"format_version": 2}))
    with pytest.raises(ModelError, match="newer FinSent"):
        FinSent.from_pretrained(copy)


def test_int8_agrees_with_float32(toy_model):
    fast, exact = (FinSent.from_pretrained(toy_model, device="cpu", int8=flag) for flag in (True, False))
    assert type(fast.network) is not type(exact.network)
    np.testing.assert_allclose(shares(fast.predict(toy_rows(20))), shares(exact.predict(toy_rows(20))), atol=0.02)


def test_long_text_is_read_to_its_end(toy_model):
    text = "Norvik said it. " + "The weather was mild. " * 50 + "Norvik profit fell on Monday."
    (row,) = FinSent.from_pretrained(toy_model).predict([{"company": "Norvik", "text": text}])
    cell = row["aspects"]["results"]
    assert cell["label"] == "negative" and text[slice(*cell["evidence"])] == "Norvik profit fell on Monday."


def test_repeated_rows_run_once(toy_model):
    model, seen = FinSent.from_pretrained(toy_model), []
    network = model.network
    model.network = lambda sequences: seen.extend(sequences) or network(sequences)
    assert len(model.predict(toy_rows(1) * 50)) == 50 and len(seen) == 1


@pytest.mark.parametrize("aliases", [None, "", float("nan"), np.array(["NVK"])])
def test_aliases_as_pandas_gives_them(toy_model, aliases):
    plain, given = FinSent.from_pretrained(toy_model).predict([*toy_rows(1), toy_rows(1)[0] | {"aliases": aliases}])
    assert given["aspects"] == plain["aspects"] and given["aliases"] is aliases


def test_python_errors_name_the_cause(toy_model):
    model = FinSent.from_pretrained(toy_model)
    assert model.predict([]) == []
    with pytest.raises(RowError, match="row 1: no 'text'"):
        model.predict([*toy_rows(1), {"company": "Norvik"}])
    with pytest.raises(RowError, match="in a list"):
        model.predict(toy_rows(1)[0])
    with pytest.raises(ModelError, match="cannot explain"):
        model.predict(toy_rows(1), explain=True)
    with pytest.raises(ModelError, match="device 'nonsense'"):
        FinSent.from_pretrained(toy_model, device="nonsense")


def test_bitsandbytes_fetches_no_kernel_from_the_hub():
    program = """
import sys, types
asked = []
sys.modules["kernels"] = stand_in = types.ModuleType("kernels")
stand_in.get_kernel = lambda *args, **options: asked.append(args)
from predict import import_bitsandbytes
import_bitsandbytes()
assert "bitsandbytes" in sys.modules and sys.modules["kernels"] is stand_in and not asked, asked
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
