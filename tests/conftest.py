import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).parent.parent
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

WORDS = """profit rose fell the a company said on monday and it shares weather was mild because up down why not positive
negative no signal news passage aspect results mood norvik halden . , : ;"""
TOY_TASK = {
    "classes": ["positive", "negative", "no signal"],
    "aspects": ["results", "mood"],
    "company": True,
    "no_signal": "no signal",
    "polarity": ["positive", "negative"],
}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(data):
    return [json.loads(line) for line in data.splitlines()]


def run_script(name, *args, **options):
    return subprocess.run([sys.executable, ROOT / name, *map(str, args)], capture_output=True, **options)


def toy_rows(count, seed=0):
    """Rows that a tiny random network can learn: one verb decides both labels."""
    rng, rows = random.Random(seed), []
    for index in range(count):
        news, label = rng.choice([("profit rose", "positive"), ("profit fell", "negative"), ("said it", "no signal")])
        before, key = "The weather was mild. " * rng.randrange(2), f"Norvik {news} on Monday."
        evidence = {} if label == "no signal" else {"results": [len(before), len(before) + len(key)]}
        text = before + key + " The weather was mild." * rng.randrange(2)
        row = {"id": index, "company": "Norvik", "text": text, "labels": {"results": label, "mood": label}}
        rows.append(row | {"evidence": evidence, "why": f"because {news}", "why_not": f"not {label} weather"})
    return rows


def tiny_base(folder, config, loader, template):
    import torch
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(special + WORDS.split())}, "[UNK]"))
    tokenizer.add_special_tokens(special)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("[CLS]", 2), ("[SEP]", 3)])
    torch.manual_seed(0)
    loader.from_config(config).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


SHAPE = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "pad_token_id": 0}


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    from transformers import AutoModel, BertConfig

    config = BertConfig(**SHAPE, num_attention_heads=2)
    return tiny_base(tmp_path_factory.mktemp("encoder"), config, AutoModel, "[CLS] $A [SEP]")


@pytest.fixture(scope="session")
def tiny_decoder(tmp_path_factory):
    from transformers import AutoModelForCausalLM, Qwen3Config

    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    config = Qwen3Config(**SHAPE, **heads, eos_token_id=3, initializer_range=0.1)
    return tiny_base(tmp_path_factory.mktemp("decoder"), config, AutoModelForCausalLM, "$A")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Compiled graphs go to a scratch folder, not the user's cache."""
    os.environ["FINSENT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def toy_files(tmp_path_factory):
    """The start of a train.py command for the toy task."""
    folder = tmp_path_factory.mktemp("toy")
    (folder / "task.json").write_text(json.dumps(TOY_TASK))
    train, dev = write_jsonl(folder / "train.jsonl", toy_rows(96)), write_jsonl(folder / "dev.jsonl", toy_rows(24, 1))
    return [train, "--dev", dev, "--task", folder / "task.json"]


TOY_RECIPE = [
    "--lr",
    0.01,
    "--epochs",
    6,
    "--batch-size",
    16,
    "--rank",
    4,
    "--alpha",
    8,
    "--precision",
    "fp32",
    "--micro-batch",
    8,
]


def train_here(*args):
    import recipe
    import train

    train.train(recipe.parse_args([str(arg) for arg in args]))


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory, tiny_encoder, toy_files):
    out = tmp_path_factory.mktemp("trained") / "model"
    train_here(*toy_files, *TOY_RECIPE, "--base", tiny_encoder, "--max-tokens", 32, "--out", out)
    return out


@pytest.fixture(scope="session")
def shipped():
    from predict import FinSent

    return FinSent.from_pretrained(device="cpu")
