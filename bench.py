"""Time FinSent beside its peers, on the same passages: `python bench.py passages.jsonl`. Use an idle machine."""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx
import psutil
import torch

import peers
from predict import (
    HERE,
    FinSent,
    Row,
    dumps,
    load_onnxruntime,
    open_text,
    positive,
    read_lines,
    run_command,
    usable_cores,
)

BATCH_SIZES = (1, 4, 16, 32)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def sample(path: Path, count: int) -> list[Row]:
    """Rows with different texts, so that nothing is saved on repeats."""
    with open_text(path) as file:
        rows = list({line.value["text"]: line.value for line in read_lines(file)}.values())
    return random.Random(0).sample(rows, min(count, len(rows)))


def afresh(model: FinSent, rows: list[Row]) -> None:
    model.recent.clear()
    model.predict(rows)


def throughput(path: Path, models: dict[str, FinSent], rivals: dict[str, peers.Peer], count: int, rounds: int) -> None:
    rows = sample(path, count)
    texts = sorted((row["text"] for row in rows), key=len)
    runs: dict[str, Callable[[], object]] = {}
    for name, peer in rivals.items():
        middle = texts[max(0, len(texts) // 2 - 16) :][:32]
        peer(middle[:2], 2)
        size = min(BATCH_SIZES, key=lambda size: seconds(partial(peer, middle, size)))
        runs[f"{name}, batches of {size}"] = partial(peer, texts, size)
    runs |= {name: partial(afresh, model, rows) for name, model in models.items()}
    # The systems take turns, so that a slow moment does not fall on one of them.
    times = zip(*([seconds(run) for run in runs.values()] for _ in range(rounds)), strict=True)
    rates = [len(rows) / statistics.median(own) for own in times]
    words = statistics.mean(len(text.split()) for text in texts)
    print(f"\n{path.name}: {len(rows)} texts of {words:.0f} words on average\n")
    print("| System | Texts a second | Times the pipeline | Seconds for 1,000 |\n|---|---|---|---|")
    for name, rate in zip(runs, rates, strict=True):
        print(f"| {name} | {rate:.1f} | {rate / rates[0]:.1f} | {1000 / rate:.1f} |", flush=True)


def command(*args: str | Path) -> tuple[float, float, float]:
    """A script's seconds to its first line and to its end, and its peak memory in MB, sampled at each line."""
    start, first, peak = time.perf_counter(), 0.0, 0
    with subprocess.Popen([sys.executable, *args], stdout=subprocess.PIPE) as process:
        assert process.stdout
        watched = psutil.Process(process.pid)
        for _ in process.stdout:
            first = first or time.perf_counter() - start
            peak = max(peak, watched.memory_info().rss)
    if process.returncode:
        raise OSError(f"{args[0]} failed")
    return first, time.perf_counter() - start, peak / 1e6


def interfaces(rows: list[Row], models: dict[str, FinSent], folders: dict[str, Path]) -> None:
    print(f"\n| System | Start to first row | One row from Python | {len(rows)} rows | {10 * len(rows)} rows |")
    print("|---|---|---|---|---|")
    first, _, peak = command(HERE / "peers.py", rows[0]["text"])
    print(f"| pipeline | {first:.2f} s, {peak:.0f} MB | | | |")
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.jsonl"), Path(folder, "large.jsonl")
        small.write_bytes(b"".join(map(dumps, rows)))
        large.write_bytes(b"".join(dumps(row | {"text": f"{row['text']} {n}"}) for n in range(10) for row in rows))
        for name, model in models.items():
            latency = statistics.median(seconds(partial(afresh, model, [row])) for row in rows[:50])
            runs = [command(HERE / "predict.py", "--model", folders[name], path) for path in (small, large)]
            cells = " | ".join(f"{total:.1f} s, {peak:.0f} MB" for _, total, peak in runs)
            print(f"| {name} | {runs[0][0]:.2f} s | {1000 * latency:.0f} ms | {cells} |", flush=True)


def multiply_limits() -> None:
    """The rate of one large product, in a feed-forward layer's shape."""
    left, right = torch.randn(2048, 768), torch.randn(3072, 768).T
    # PyTorch's own int8 product has no fast kernel on CPUs without VNNI.
    graph = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> product (uint8[2048, 768] x) => (int32[2048, 3072] y)'
        "{ y = MatMulInteger(x, w) }"
    )
    graph.graph.initializer.append(onnx.numpy_helper.from_array(right.to(torch.int8).numpy(), "w"))
    session = load_onnxruntime().InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    products = {
        "float32": partial(torch.mm, left, right),
        "int8": partial(session.run, None, {"x": left.to(torch.uint8).numpy()}),
    }
    rates = {name: 2 * 2048 * 768 * 3072 / min(seconds(run) for _ in range(8)) for name, run in products.items()}
    print("Matrix-multiply limit, G operations a second:", ", ".join(f"{k} {v / 1e9:,.0f}" for k, v in rates.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description="Time FinSent and its peers on this machine's CPU.")
    parser.add_argument("inputs", nargs="+", type=Path, help="JSONL files; the first also times the command line")
    parser.add_argument("--models", nargs="+", type=Path, default=[HERE], help="model folders")
    parser.add_argument("--rows", type=positive, default=200, help="texts from each file (default: 200)")
    parser.add_argument("--rounds", type=positive, default=3, help="timed runs, of which the median counts")
    args = parser.parse_args()
    print(f"{usable_cores()} cores, {torch.backends.cpu.get_cpu_capability()}")
    multiply_limits()
    folders = {"FinSent" if folder.resolve() == HERE.resolve() else str(folder): folder for folder in args.models}
    models = {name: FinSent.from_pretrained(folder, device="cpu") for name, folder in folders.items()}
    rivals = {"pipeline": peers.pipeline_peer(), "int8 peer": peers.int8_peer(usable_cores())}
    for path in args.inputs:
        throughput(path, models, rivals, args.rows, args.rounds)
    interfaces(sample(args.inputs[0], args.rows), models, folders)


if __name__ == "__main__":
    run_command(main)
