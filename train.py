"""Fit a LoRA adapter and a head: `python train.py train.jsonl --dev dev.jsonl --out DIR`."""

import argparse
import hashlib
import math
import random
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import peft
import safetensors.torch
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, set_seed
from scipy.special import log_softmax
from sklearn.metrics import f1_score
from tqdm import tqdm
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

import checkpoints
from dataset import Example, augment, crop, plan_steps, read_examples
from fused_lora import fuse
from learner import Item, Learner
from predict import (
    HEAD,
    Int8Graph,
    ModelFiles,
    RowEncoder,
    Task,
    batches,
    fetch,
    load_adapter,
    load_base,
    run_command,
    sole_writer,
)
from reasons import FIELDS, ReasonMatcher
from recipe import BASE, Recipe, parse_args, read_task, settle


@dataclass(frozen=True)
class Job:
    """Everything that decides a run's result, all checked before any weights are loaded."""

    recipe: Recipe
    task: Task
    base: str
    revision: str | None
    start: ModelFiles | None
    train: list[Example]
    dev: list[Example]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(ascii((self.recipe, self.task, self.base, self.revision)).encode())
        digest.update(ascii((self.start and self.start.digest, len(self.train))).encode())
        for example in self.train + self.dev:
            digest.update(ascii(example.row).encode())
        return digest.hexdigest()


def prepare(args: argparse.Namespace) -> Job:
    start = ModelFiles(args.init) if args.init else None
    task = start.task if start else read_task(args)
    base, revision = (start.base, start.revision) if start else (args.base or BASE, args.revision)
    config_path = fetch(base, "config.json", revision)
    # The Hub's cache names a snapshot's folder after its commit.
    base, revision = (str(Path(base).absolute()), None) if Path(base).is_dir() else (base, config_path.parent.name)
    config = AutoConfig.from_pretrained(config_path.parent, trust_remote_code=False)
    recipe, task = settle(args, task, base, config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES, start)
    if recipe.layers > config.num_hidden_layers:
        raise ValueError(f"--layers is {recipe.layers}, but {base} has {config.num_hidden_layers}")
    if recipe.frozen >= (depth := recipe.layers or config.num_hidden_layers):
        raise ValueError(f"--frozen is {recipe.frozen}, which leaves none of the {depth} layers to train")
    if not task.decoder and task.max_tokens + 50 > config.max_position_embeddings:
        raise ValueError(f"--max-tokens can be at most {config.max_position_embeddings - 50} for {base}")
    train, dev = read_examples(args.train, task, recipe.distil), read_examples(args.dev, task)
    for field in FIELDS[recipe.reasons]:
        if not any(example.row.get(field) for example in train):
            raise ValueError(f"--reasons {recipe.reasons} needs rows with '{field}'; label.py can write it")
    task = replace(task, evidence=bool(start and task.evidence) or any(example.evidence for example in train))
    return Job(recipe, task, base, revision, start, train, dev)


def precision(asked: str) -> str:
    if asked != "auto":
        return asked
    if torch.cuda.is_available():
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def build_learner(job: Job, encoder: RowEncoder, device: torch.device, dtype: torch.dtype) -> Learner:
    recipe, on_cpu = job.recipe, device.type == "cpu"
    # On a CPU, plain attention has a much faster backward pass than the fused kernel.
    base = load_base(
        job.base, job.revision, job.task, str(device), dtype, attn_implementation="eager" if on_cpu else None
    )
    if job.task.decoder and not on_cpu:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM" if job.task.decoder else "FEATURE_EXTRACTION",
        r=recipe.rank,
        lora_alpha=recipe.alpha,
        lora_dropout=recipe.dropout,
        target_modules="all-linear",
    )
    model: Any = peft.get_peft_model(base, lora, revision=job.revision)
    for name, weight in model.named_parameters():
        if (layer := re.search(r"\.(\d+)\.", name)) and int(layer[1]) < recipe.frozen:
            weight.requires_grad_(False)
    writes = job.task.decoder and (recipe.label_words or recipe.reasons != "none")
    learner = Learner(model, encoder, recipe.signal_weight, writes)
    if job.start:
        load_adapter(model, job.start)
        head = safetensors.torch.load_file(job.start.paths[HEAD])
        learner.head.load_state_dict({name: head[name] for name in ("weight", "bias")})
    if recipe.reasons != "none" and not job.task.decoder:
        learner.matcher = ReasonMatcher(job.train, encoder, base.get_input_embeddings().weight, base.config.hidden_size)
    if on_cpu:
        fuse(model)
    for part in (learner.head, learner.matcher):
        if part is not None:
            part.to(device)
    learner.class_weights = learner.class_weights.to(device)
    return learner


def encode(examples: Sequence[Example], encoder: RowEncoder) -> list[Item]:
    """The rows that give the network something to read."""
    return [(example, windows) for example in examples if (windows := encoder.encode(example.row).windows)]


def length(item: Item) -> int:
    return sum(len(window.ids) for window in item[1])


def schedule(job: Job, encoder: RowEncoder, rows: list[Item], micro_batch: int) -> Iterator[list[list[Item]]]:
    """Steps without end. They depend on the seed alone, so every process and every resumed run sees the same ones."""
    rng = random.Random(job.recipe.seed)
    while True:
        items = rows
        if job.recipe.augment and job.task.company:
            varied = [augment(crop(example, job.task, rng), job.train, rng) for example, _ in rows]
            items = [
                item if new.row == item[0].row else next(iter(encode([new], encoder)), item)
                for item, new in zip(rows, varied, strict=True)
            ]
        for step in plan_steps([length(item) for item in items], job.recipe.batch_size, micro_batch, rng):
            yield [[items[index] for index in micro] for micro in step]


def score_dev(learner: Learner, items: list[Item], accelerator: Accelerator) -> tuple[dict[str, float], float]:
    """The card's two macro-F1 figures, and the temperature, of 1 or more, at which the labels are likeliest.

    The first figure pools the cells of all aspects but the last, and the second is the last one's.
    """
    cells = []
    set_dropout(learner, False)
    for batch in batches(items[accelerator.process_index :: accelerator.num_processes], length, 2048):
        with accelerator.autocast():
            rows = learner.logits([windows for _, windows in batch])
        for (example, _), row in zip(batch, rows, strict=True):
            cells += [(aspect, label, row[aspect]) for aspect, label in np.argwhere(example.targets)]
    set_dropout(learner, True)
    aspects, truth, logits = map(np.array, zip(*gather_object(cells), strict=True))
    last = aspects == len(learner.task.aspects) - 1
    groups = {"aspects": ~last, learner.task.aspects[-1]: last}
    scores = {
        name: f1_score(truth[at], logits[at].argmax(1), average="macro") for name, at in groups.items() if at.any()
    }
    likeliest = max(
        np.linspace(1, 3, 41), key=lambda heat: log_softmax(logits / heat, 1)[range(len(truth)), truth].sum()
    )
    return scores, float(likeliest)


def set_dropout(learner: Learner, on: bool) -> None:
    """Switch LoRA's dropout. The base's own is slow on a CPU, and stays off.

    This stands in for `eval()`, in which bitsandbytes repacks NF4 weights on some CPUs into a form with no gradient.
    """
    learner.train()
    for name, module in learner.named_modules():
        if isinstance(module, torch.nn.Dropout):
            module.train(on)
            module.p *= "lora_dropout" in name


def measure_spreads(learner: Learner, rows: list[Item], accelerator: Accelerator) -> checkpoints.Tensors:
    """How large each input channel of the linear layers runs. The int8 graph evens them out with this."""
    peaks: checkpoints.Tensors = {}
    if learner.model.config.model_type not in Int8Graph.FAMILIES:
        return peaks

    def record(name: str, x: torch.Tensor) -> None:
        peak = x.float().abs().amax((0, 1))
        peaks[name] = torch.maximum(peaks.get(name, peak), peak)

    for name, module in learner.model.get_base_model().named_modules():
        if name.endswith(("self.query", "intermediate.dense")):
            module.register_forward_pre_hook(lambda _, inputs, name=name: record(name, inputs[0]))
    set_dropout(learner, False)
    for _, windows in random.Random(0).sample(rows, min(48, len(rows))):
        with accelerator.autocast():
            learner.logits([windows])
    return {name: (peak / peak.median().clamp(1e-6)).clamp(1).sqrt() for name, peak in peaks.items()}


def take_step(learner: Learner, step: list[list[Item]], optimizer: Any, accelerator: Accelerator) -> float:
    """One update, with the step's micro-batches dealt out to the processes. Gives this process's part of the loss."""
    weights, total = [weight for group in optimizer.param_groups for weight in group["params"]], 0.0
    own = step[accelerator.process_index :: accelerator.num_processes]
    # Long articles have many windows each, so rows alone do not bound the memory.
    for micro in (part for rows in own for part in batches(rows, length, 6144)):
        with accelerator.autocast():
            loss = learner(micro) / sum(map(len, step))
        accelerator.backward(loss)
        total += loss.item()
    if accelerator.num_processes > 1:  # Only the adapter has gradients, so one small sum does DDP's work.
        grads = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        summed = accelerator.reduce(torch.nn.utils.parameters_to_vector(grads), "sum")
        for weight, grad in zip(weights, summed.split([weight.numel() for weight in weights]), strict=True):
            weight.grad = grad.view_as(weight)
    if not math.isfinite(total) and accelerator.scaler is None:
        raise ValueError("the loss is no longer finite; try a lower --lr")
    accelerator.clip_grad_norm_(weights, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return total


def fit(job: Job, out: Path, overwrite: bool, save_every: float, accelerator: Accelerator) -> None:
    recipe, main_process = job.recipe, accelerator.is_main_process
    checkpoint = checkpoints.beside(out, "checkpoint")
    progress: dict[str, Any] = {"job": job.fingerprint(), "step": 0, "best": -1.0, "temperature": 1.0}
    if checkpoint.exists():
        if (saved := checkpoints.read_progress(checkpoint))["job"] != progress["job"]:
            raise ValueError(
                f"{checkpoint} is from a run with other rows or settings; delete it, or give another --out"
            )
        progress = saved
    if len(set(gather_object([progress["step"]]))) > 1:
        raise ValueError(f"the machines would resume at different steps; copy {checkpoint} to each of them")
    encoder = RowEncoder(job.task, job.base, job.revision)
    rows, dev = encode(job.train, encoder), encode(job.dev, encoder)
    if not rows or (job.dev and not dev):
        raise ValueError("no training row, or no dev row, has its company in its text")

    set_seed(recipe.seed)
    dtype = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[accelerator.mixed_precision]
    learner = build_learner(job, encoder, accelerator.device, dtype)
    weights: checkpoints.Tensors = {name: weight for name, weight in learner.named_parameters() if weight.requires_grad}
    optimizer = accelerator.prepare(torch.optim.AdamW(weights.values(), betas=(0.9, 0.98), fused=True))
    best = checkpoints.load_checkpoint(checkpoint, weights, optimizer) if progress["step"] else {}

    most = min(recipe.micro_batch, max(1, recipe.batch_size // accelerator.num_processes))
    micro_batch = max(size for size in range(1, most + 1) if recipe.batch_size % size == 0)
    epoch_steps = len(plan_steps([1] * len(rows), recipe.batch_size, micro_batch, random.Random(0)))
    total = math.ceil(recipe.epochs * epoch_steps)
    bar = tqdm(total=total, initial=progress["step"], unit=" steps", disable=None if main_process else True)

    def report(message: str) -> None:
        if main_process:
            bar.write(message, file=sys.stderr)

    shared = f" over {accelerator.num_processes} processes" if accelerator.num_processes > 1 else ""
    resuming = f"; resuming at step {progress['step']}" if progress["step"] else ""
    report(f"{len(rows):,} rows, {total:,} steps{shared}{resuming}")
    tokens, losses, saved_at, since = 0, [], time.monotonic(), time.monotonic()
    set_dropout(learner, True)
    for number, step in zip(range(1, total + 1), schedule(job, encoder, rows, micro_batch), strict=False):
        if number <= progress["step"]:
            continue
        torch.manual_seed(hash((recipe.seed, number, accelerator.process_index)))  # Dropout then resumes exactly too.
        optimizer.param_groups[0]["lr"] = recipe.lr * min(
            number / (0.06 * total), (total - number + 1) / (0.94 * total), 1
        )
        losses.append(take_step(learner, step, optimizer, accelerator))
        tokens += sum(length(item) for micro in step for item in micro)
        progress["step"] = number
        bar.update()
        epoch_ended = number % epoch_steps == 0 or number == total
        if epoch_ended or number % 100 == 0:
            loss, speed = np.mean(losses) * accelerator.num_processes, tokens / (time.monotonic() - since)
            message = f"step {number}/{total}: loss {loss:.3f}, {speed:,.0f} tokens/s"
            if epoch_ended and dev:
                scores, temperature = score_dev(learner, dev, accelerator)
                message += "; dev macro-F1: " + ", ".join(f"{name} {score:.4f}" for name, score in scores.items())
                if (score := float(np.mean(list(scores.values())))) >= progress["best"]:
                    progress["best"], best = score, {name: weight.detach().clone() for name, weight in weights.items()}
                    progress["temperature"] = temperature
            report(message)
            tokens, losses, since = 0, [], time.monotonic()
        if main_process and time.monotonic() - saved_at >= save_every:
            checkpoints.save_checkpoint(checkpoint, weights, best, optimizer, progress)
            saved_at = time.monotonic()
    bar.close()

    if main_process:
        checkpoints.save_checkpoint(checkpoint, weights, best, optimizer, progress)
        checkpoints.check_destination(out, overwrite)  # Again: files may have been put there since the start.
        checkpoints.assign(weights, best)
        learner.soften(progress["temperature"])
        checkpoints.save_model(out, learner, measure_spreads(learner, rows, accelerator))
        checkpoint.unlink(missing_ok=True)
        report(f"wrote {out}, with a temperature of {progress['temperature']:.2f} folded into its head")
    accelerator.wait_for_everyone()


def train(args: argparse.Namespace) -> None:
    out = args.out.resolve()
    checkpoints.check_destination(out, args.overwrite)
    job = prepare(args)
    accelerator = Accelerator(mixed_precision=precision(job.recipe.precision).replace("fp32", "no"))
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        with sole_writer(out) if accelerator.is_main_process else nullcontext():
            fit(job, out, args.overwrite, args.save_every, accelerator)
    except torch.OutOfMemoryError:
        raise OSError("the GPU is out of memory; lower --micro-batch or --max-tokens") from None
    accelerator.end_training()


if __name__ == "__main__":
    run_command(lambda: train(parse_args()))
