"""Label passages here or on a Ray cluster. Ray's workers get this file, predict.py and the model's four files."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import predict
from predict import FinSent, ModelFiles, Row

Labelled = list[tuple[str, str]]  # Each passage's key, and the model's fields for it as JSON.
BATCH = 64  # Passages between saves, and in one task of a Ray worker.


def label_batch(model: FinSent, keys: Sequence[str], rows: Sequence[Row]) -> Labelled:
    added = model.label([model.encoder.encode(row) for row in rows])
    return list(zip(keys, map(json.dumps, added), strict=True))


def label_here(passages: Mapping[str, Row], files: ModelFiles, options: Row) -> Iterator[Labelled]:
    model = FinSent(files, **options)
    waiting = iter(passages)
    while keys := list(islice(waiting, BATCH)):
        yield label_batch(model, keys, [passages[key] for key in keys])


class Worker:
    """One model in one of Ray's processes."""

    def __init__(self, options: Row) -> None:
        self.model = FinSent.from_pretrained(predict.HERE, **options)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, list[str]]:
        labelled = label_batch(self.model, batch["key"], list(map(json.loads, batch["row"])))
        return {"key": [key for key, _ in labelled], "added": [added for _, added in labelled]}


def connect(address: str, folder: str) -> Any:
    """Join a running cluster, and send it the folder."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray.data
    except ImportError:
        raise ValueError("--ray needs the ray extra: pip install '.[ray]'") from None
    if address != "auto" and (":" not in address or "://" in address):
        raise ValueError(f"--ray takes a running cluster's HOST:PORT, or auto, not {address!r}")
    ray.init(address, runtime_env={"working_dir": folder}, logging_level=logging.ERROR, log_to_driver=False)
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    return ray


def label_on_ray(
    passages: Mapping[str, Row], files: ModelFiles, options: Row, address: str, workers: int | None
) -> Iterator[Labelled]:
    """A worker has one GPU if the device is CUDA, and else `threads` cores. Ray runs a lost worker's batches again."""
    with tempfile.TemporaryDirectory() as folder:
        for path in (Path(__file__), Path(predict.__file__), *files.paths.values()):
            shutil.copyfile(path, Path(folder, path.name))
        ray = connect(address, folder)
    options = options | {"device": options["device"] or "cpu", "threads": options["threads"] or 1}
    resource, each = ("GPU", 1) if options["device"].startswith("cuda") else ("CPU", options["threads"])
    try:
        if not (room := sum(int(node["Resources"].get(resource, 0) // each) for node in ray.nodes() if node["Alive"])):
            raise ValueError(f"no node of the Ray cluster has the {each} {resource} that a worker needs")
        items = [{"key": key, "row": json.dumps(row)} for key, row in passages.items()]
        blocks = -(-len(items) // BATCH)
        dataset = ray.data.from_items(items, override_num_blocks=blocks).map_batches(
            Worker,
            fn_constructor_args=[options],
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(size=min(workers or room, room, blocks)),
            **{f"num_{resource.lower()}s": each},
        )
        for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
            yield list(zip(map(str, batch["key"]), map(str, batch["added"]), strict=True))
    except ray.exceptions.RayError as error:
        raise ValueError(f"a Ray worker failed: {str(error).strip().splitlines()[-1]}") from None
    finally:
        ray.shutdown()
