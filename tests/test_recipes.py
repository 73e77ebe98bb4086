"""The code in docs/recipes.md, and the endpoint's handler."""

import re

import pytest
from conftest import ROOT

from handler import EndpointHandler
from predict import RowError

PANDAS, DATASETS, ENDPOINT = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "recipes.md").read_text(), re.DOTALL)
ROW = {"company": "Norvik", "text": "Norvik's profit rose 31% to a record."}


@pytest.mark.parametrize(("code", "name"), [(PANDAS, "frame"), (DATASETS, "dataset")], ids=["pandas", "datasets"])
def test_a_recipe_adds_a_column_for_each_aspect(code, name, shipped):
    exec(code, names := {})
    table = names[name]
    rows = shipped.predict({"company": c, "text": t} for c, t in zip(table["company"], table["text"], strict=True))
    for aspect in shipped.task.aspects:
        assert list(table[aspect]) == [row["aspects"][aspect]["label"] for row in rows]


def test_the_endpoint_recipe(monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(ENDPOINT, names := {})
    assert names["rows"] == names["handler"].model.predict([ROW])


def test_the_handlers_requests():
    handler = EndpointHandler(str(ROOT))
    [expected] = handler.model.predict([ROW])
    assert handler({"inputs": [ROW, ROW]}) == [expected, expected]
    assert handler({"inputs": ROW["text"], "parameters": {"company": "Norvik"}}) == [expected]
    assert handler({"inputs": [ROW], "parameters": {"company": "Halden", "aliases": ["HLDA"]}}) == [expected]
    for body, message in [
        ({}, '"inputs"'),
        ({"inputs": "Profit rose."}, "no 'company'"),
        ({"inputs": [ROW, 7]}, "row 1"),
        ({"inputs": [ROW] * 1001}, "limit"),
        ({"inputs": ROW, "parameters": {"top_k": 1}}, "top_k"),
    ]:
        with pytest.raises(RowError, match=message):
            handler(body)
