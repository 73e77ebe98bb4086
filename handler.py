"""The entry point for Hugging Face Inference Endpoints."""

from typing import Any

from predict import HERE, FinSent, Row, RowError

MAX_ROWS = 1000


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        self.model = FinSent.from_pretrained(path or HERE)

    def __call__(self, data: dict[str, Any]) -> list[Row]:
        """Label `inputs`: a row, a text, or a list of either. `parameters` gives the fields that a row lacks."""
        if not isinstance(data, dict) or "inputs" not in data:
            raise RowError('the request needs "inputs", as in {"inputs": {"company": "Norvik", "text": "..."}}')
        inputs = data["inputs"] if isinstance(data["inputs"], list) else [data["inputs"]]
        if len(inputs) > MAX_ROWS:
            raise RowError(f"the request has {len(inputs):,} rows; the limit is {MAX_ROWS:,}")
        shared = data.get("parameters") or {}
        if not isinstance(shared, dict) or shared.keys() - {"company", "aliases"}:
            raise RowError(f'"parameters" may have only "company" and "aliases", not {shared!r:.80}')
        rows = [{"text": row} if isinstance(row, str) else row for row in inputs]
        # A row that names its own company must not take another one's aliases.
        return self.model.predict(
            shared | row if isinstance(row, dict) and "company" not in row else row for row in rows
        )
