"""What training writes: the four model files, and a checkpoint to resume from. Neither is ever left half-written."""

import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from learner import Learner
from predict import ADAPTER, CONFIG, HEAD, MODEL_FILES, TASK, Row, atomic, seal

Tensors = dict[str, Tensor]


def beside(folder: Path, suffix: str) -> Path:
    return folder.with_name(f"{folder.name}.{suffix}")


def check_destination(folder: Path, overwrite: bool) -> None:
    if os.path.ismount(folder):
        raise FileExistsError(
            f"{folder} is a mount point, which cannot be swapped whole; give --out a folder inside it"
        )
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if others := names - set(MODEL_FILES):
        raise FileExistsError(f"{folder} holds other files, such as {min(others)}; give --out a folder of its own")
    if names and not overwrite:
        raise FileExistsError(f"{folder} already holds a model; give another --out, or --overwrite")


def save_model(folder: Path, learner: Learner, spreads: Tensors) -> None:
    """Write the files in a folder beside this one, which then takes its place."""
    state = peft.get_peft_model_state_dict(learner.model, save_embedding_layers=False)
    adapter = safetensors.torch.save({name: t.half().cpu().contiguous() for name, t in state.items()}, {"format": "pt"})
    settings = learner.model.peft_config["default"].to_dict() | {"inference_mode": True}
    settings["target_modules"] = sorted(settings["target_modules"])
    kept = ("peft_type", "task_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "lora_dropout")
    # Only the settings in use, so that older releases of PEFT can read the file too.
    config = {name: settings[name] for name in (*kept, "target_modules", "fan_in_fan_out", "bias", "inference_mode")}
    head = {name: tensor.cpu() for name, tensor in (learner.head.state_dict() | spreads).items()}
    files = {
        CONFIG: json.dumps(config, indent=2).encode() + b"\n",
        ADAPTER: adapter,
        HEAD: safetensors.torch.save(head, {"seal": seal(adapter, config, learner.task)}),
        TASK: json.dumps(asdict(learner.task), indent=2, ensure_ascii=False).encode() + b"\n",
    }
    new, old = beside(folder, "finsent-new"), beside(folder, "finsent-old")
    for stale in (new, old):
        shutil.rmtree(stale, ignore_errors=True)
    new.mkdir()
    for name, data in files.items():
        with atomic(new / name) as file:
            file.write(data)
    if folder.exists():
        folder.rename(old)
    new.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


def save_checkpoint(path: Path, weights: Tensors, best: Tensors, optimizer: Any, progress: Row) -> None:
    moments = {f"{at}/{name}": t for at, state in optimizer.state_dict()["state"].items() for name, t in state.items()}
    groups = {"weights": weights, "best": best, "optimizer": moments}
    tensors = {f"{group}/{name}": t.detach().cpu() for group, named in groups.items() for name, t in named.items()}
    with atomic(path) as file:
        file.write(safetensors.torch.save(tensors, {"progress": json.dumps(progress)}))


def read_progress(path: Path) -> Row:
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["progress"])


def load_checkpoint(path: Path, weights: Tensors, optimizer: Any) -> Tensors:
    """Restore the weights and the optimiser, and give the best weights so far."""
    groups: dict[str, Tensors] = {"weights": {}, "best": {}, "optimizer": {}}
    for key, tensor in safetensors.torch.load(path.read_bytes()).items():
        group, _, name = key.partition("/")
        groups[group][name] = tensor
    state: dict[int, Tensors] = {}
    for key, tensor in groups["optimizer"].items():
        at, _, name = key.partition("/")
        state.setdefault(int(at), {})[name] = tensor
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    assign(weights, groups["weights"])
    return groups["best"]


@torch.no_grad()
def assign(weights: Tensors, values: Tensors) -> None:
    for name, value in values.items():
        weights[name].copy_(value)
