"""The settings of a training run, and the command line that gives them."""

import argparse
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from predict import HERE, TASK, ModelFiles, Row, Task, positive

BASE = "FacebookAI/roberta-base"
PROMPT, PLAIN_PROMPT = "Company: {company}\n\nPassage:\n{text}", "Passage:\n{text}"
ASPECT_PROMPT = "\n\nAspect: {aspect}\nSignal:"


def setting(default: Any, kind: Any, text: str, **extra: Any) -> Any:
    return field(default=default, metadata={"type": kind, "help": text, **extra})


@dataclass(frozen=True)
class Recipe:
    """The defaults are the shipped model's. `SHAPE`, `DECODER` and `CONTINUED` change some of them."""

    epochs: float = setting(2, float, "passes over the rows")
    lr: float = setting(6e-4, float, "the peak learning rate, after a linear warm-up and before a linear decay")
    rank: int = setting(32, positive, "LoRA's rank")
    alpha: int = setting(64, positive, "LoRA's alpha")
    dropout: float = setting(0.0, float, "LoRA's dropout")
    batch_size: int = setting(32, positive, "rows a step, over all processes")
    micro_batch: int = setting(16, positive, "rows a forward pass")
    max_tokens: int = setting(256, positive, "the cap on each window")
    layers: int = setting(0, int, "use only the base's first layers; 0 is all of them")
    frozen: int = setting(0, int, "leave this many of the first layers untrained, which saves their backward pass")
    signal_weight: float = setting(1.0, float, "the loss's weight on every class but no signal")
    augment: bool = setting(True, bool, "crop passages, and vary their case and surroundings, in tasks with a company")
    nf4: bool = setting(False, bool, "keep a decoder in 4 bits (QLoRA), in training and in prediction")
    reasons: str = setting(
        "none", str, "learn from `why` (positive), or `why_not` too", choices=("none", "positive", "both")
    )
    label_words: bool = setting(False, bool, "teach a decoder to write its label, as --reasons positive and both do")
    distil: float = setting(
        0.0, float, "learn from predict.py's output rows, with this weight where they have labels too"
    )
    precision: str = setting(
        "auto", str, "auto is half precision where it is fast", choices=("auto", "fp32", "bf16", "fp16")
    )
    seed: int = setting(0, int, "the random seed")

    def __post_init__(self) -> None:
        if not (self.epochs > 0 and self.lr > 0 and self.signal_weight > 0):
            raise ValueError("--epochs, --lr and --signal-weight must be above 0")
        if not (0 <= self.dropout < 1 and 0 <= self.distil <= 1 and self.layers >= 0 and self.frozen >= 0):
            raise ValueError("--dropout and --distil must be between 0 and 1, and --layers and --frozen at least 0")


SHAPE: Row = {"layers": 10, "frozen": 3}  # Of the default base alone.
DECODER: Row = {
    "lr": 1e-4,
    "rank": 16,
    "alpha": 32,
    "batch_size": 16,
    "dropout": 0.05,
    "micro_batch": 4,
    "max_tokens": 1024,
    "augment": False,
    "nf4": True,
}
CONTINUED: Row = {"lr": 1e-4}  # Gentler, so that a few new rows do not undo what the model knows.


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fit a LoRA adapter and a head, and write a model folder.")
    parser.add_argument("train", nargs="+", type=Path, help="JSONL files of labelled rows")
    parser.add_argument(
        "--dev", nargs="+", action="extend", type=Path, default=[], help="rows that pick the best epoch"
    )
    parser.add_argument("--out", type=Path, required=True, help="the model folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is already there")
    parser.add_argument("--task", type=Path, help="a task file or a model folder (default: the five aspects)")
    parser.add_argument("--base", help=f"a Hub id or folder (default: {BASE})")
    parser.add_argument("--revision", help="the base's revision (default: its latest, which is then pinned)")
    parser.add_argument("--init", help="go on from this model folder or Hub id")
    parser.add_argument(
        "--save-every", type=float, default=60, metavar="SECONDS", help="between checkpoints (default: 60)"
    )
    for item in fields(Recipe):
        options = dict(item.metadata)
        cases = {"the default base": SHAPE, "decoders": DECODER, "--init": CONTINUED}
        others = "".join(f"; {case}: {values[item.name]}" for case, values in cases.items() if item.name in values)
        options["help"] += f" (default: {item.default}{others})"
        if options["type"] is bool:
            options = {"action": argparse.BooleanOptionalAction, "help": options["help"]}
        parser.add_argument(f"--{item.name.replace('_', '-')}", **options)
    args = parser.parse_args(argv)
    fixed = ("task", "base", "revision", "rank", "alpha", "layers")
    if args.init and (given := [name for name in fixed if getattr(args, name) is not None]):
        parser.error(f"--{given[0]} comes from the model that --init names")
    return args


def read_task(args: argparse.Namespace) -> Task:
    path = args.task or HERE / "tasks" / "aspects.json"
    return Task.load(path / TASK if path.is_dir() else path)


def settle(
    args: argparse.Namespace, task: Task, base: str, decoder: bool, start: ModelFiles | None
) -> tuple[Recipe, Task]:
    """The run's recipe, and the task as the model will record it."""
    settings = dict(DECODER if decoder else SHAPE if base == BASE else {})
    if start:
        settings |= CONTINUED | {"rank": start.config["r"], "alpha": start.config["lora_alpha"], "nf4": task.nf4}
        settings |= {"layers": task.layers or 0, "max_tokens": task.max_tokens}
    settings |= {item.name: getattr(args, item.name) for item in fields(Recipe) if getattr(args, item.name) is not None}
    recipe = Recipe(**settings)
    if not decoder and (recipe.nf4 or recipe.label_words):
        raise ValueError(f"--nf4 and --label-words are for decoders, and {base} is an encoder")
    prompt = (task.prompt or (PROMPT if task.company else PLAIN_PROMPT)) if decoder else None
    task = replace(task, prompt=prompt, aspect_prompt=(task.aspect_prompt or ASPECT_PROMPT) if decoder else None)
    return recipe, replace(
        task, max_tokens=recipe.max_tokens, layers=recipe.layers or None, nf4=recipe.nf4, reasons=recipe.reasons
    )
