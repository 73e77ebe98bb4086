"""Label news passages for a company: `python predict.py input.jsonl > out.jsonl`, or `FinSent` from Python.

This file imports no sibling. It works wherever it is copied with the four model files.
PyTorch is imported only where it is needed, because the default CPU path starts several seconds sooner without it.
"""

import argparse
import hashlib
import json
import logging
import os
import queue
import re
import sys
import tempfile
import threading
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import version
from itertools import chain, groupby, islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import sentencex
from anyascii import anyascii
from cleanco import basename
from filelock import FileLock, Timeout
from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import tqdm

if TYPE_CHECKING:
    import torch

__all__ = ["FinSent", "ModelError", "RowError"]

FORMAT_VERSION = 1
CONFIG, ADAPTER, HEAD, TASK = MODEL_FILES = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "score_head.safetensors",
    "thresholds.json",
)
HERE = Path(__file__).absolute().parent  # Not resolved: in the Hub's cache this file is a link into a blob folder.
MAX_TEXT, MAX_NAME, MAX_ALIASES, MAX_LINE = 500_000, 200, 100, 10_000_000  # Characters, but for the aliases.
CHUNK_ROWS, CHUNK_TOKENS = 512, 32_768  # The most that is sorted by length and run together.
LEAD = 48  # The most tokens that an encoder's window may have beyond its cap, to name the company.

Row = dict[str, Any]
Span = tuple[int, int]


class RowError(ValueError):
    """A row that cannot be labelled."""


class ModelError(ValueError):
    """A model that cannot be loaded, or cannot do what was asked."""


# ---------------------------------------------------------------- The model's files


@dataclass(frozen=True)
class Task:
    """The contents of thresholds.json: what a model labels, and how it reads a row."""

    classes: list[str]
    aspects: list[str]
    company: bool = False
    no_signal: str | None = None  # The class that says nothing, and so has no evidence.
    polarity: list[str] | None = None  # The two classes whose shares give `score`: the first minus the second.
    evidence: bool = False
    max_tokens: int = 256
    layers: int | None = None  # Only the base's first layers are used.
    prompt: str | None = None  # Decoders only, like the three below.
    aspect_prompt: str | None = None
    nf4: bool = False
    reasons: str = "none"
    format_version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        for name, values, least in (("classes", self.classes, 2), ("aspects", self.aspects, 1)):
            if not is_strings(values) or len(values) < least or len(set(values)) < len(values):
                raise ValueError(f"'{name}' must be a list of at least {least} different strings")
        if self.no_signal not in (None, *self.classes):
            raise ValueError(f"'no_signal' is {self.no_signal!r}, which is not one of the classes")
        if self.company and self.no_signal is None:
            raise ValueError("a task with a company needs 'no_signal': the class for a company that is not in the text")
        if self.polarity is not None and not len(self.polarity) == len(set(self.polarity) & set(self.classes)) == 2:
            raise ValueError("'polarity' must be two of the classes, the favourable one first")
        if self.max_tokens < 32:
            raise ValueError("'max_tokens' must be at least 32")

    @classmethod
    def load(cls, path: Path) -> Task:
        try:
            fields = json.loads(path.read_text("utf-8-sig"))
            if fields.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
                raise ValueError(f"format version {fields['format_version']} needs a newer FinSent")
            return cls(**fields)
        except (AttributeError, TypeError, ValueError) as error:
            raise ModelError(f"{path}: {error}") from None

    @property
    def decoder(self) -> bool:
        return self.prompt is not None


def is_strings(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


def fetch(source: str | Path, name: str, revision: str | None = None) -> Path:
    """One file of a folder or a Hub repository. A cached file of a pinned revision needs no network."""
    if Path(source).is_dir():
        if not (path := Path(source) / name).is_file():
            raise ModelError(f"{source} has no {name}")
        return path
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    # Mirrors advise a huge HF_HUB_ETAG_TIMEOUT, and the client's sockets overflow on one of more than 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)
    # A pinned file never changes, and the download call makes a request of its own even when the file is cached.
    if re.fullmatch("[0-9a-f]{40}", revision or ""):
        if isinstance(cached := try_to_load_from_cache(str(source), name, revision=revision), str):
            return Path(cached)
    try:
        return Path(hf_hub_download(str(source), name, revision=revision))
    except Exception as error:  # The Hub client's errors and its HTTP library's share no base class.
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"{source} is not a folder, and its {name} could not be had from the Hub: {reason}") from None


def seal(adapter: bytes, config: Row, task: Task) -> str:
    """What a head records of the adapter and task that it was trained with."""
    settings = [config["r"], config["lora_alpha"], task.classes, task.aspects, task.layers, task.decoder]
    return hashlib.sha256(adapter + json.dumps(settings).encode()).hexdigest()


class ModelFiles:
    """The four files of a model, checked to belong together."""

    def __init__(self, source: str | Path, revision: str | None = None) -> None:
        self.paths = {name: fetch(source, name, revision) for name in MODEL_FILES}
        self.task = Task.load(self.paths[TASK])
        data = {name: path.read_bytes() for name, path in self.paths.items()}
        try:
            self.config = json.loads(data[CONFIG])
            self.base, self.revision = self.config["base_model_name_or_path"], self.config["revision"]
            with safe_open(self.paths[HEAD], "numpy") as head:
                sealed = (head.metadata() or {}).get("seal") == seal(data[ADAPTER], self.config, self.task)
        except (KeyError, TypeError, ValueError, SafetensorError) as error:
            raise ModelError(f"{source}: {CONFIG} or {HEAD} is damaged ({error}); download it again") from None
        if not sealed:
            raise ModelError(f"{source}: the head was not trained with this adapter and task; use one run's four files")
        # Git on Windows may change the JSON files' line ends, which must not change the hash.
        settings = data[CONFIG].replace(b"\r", b"") + data[TASK].replace(b"\r", b"")
        self.digest = hashlib.sha256(settings + data[HEAD]).hexdigest()  # The head's seal covers the adapter.


# ---------------------------------------------------------------- Finding the company

WORD = re.compile(r"(?:[^\W_]|[\u0300-\u036f])+|&(?:amp;)?")
LEGAL_TAIL = re.compile(
    r"(?:,? (?:& )?(?:Inc|Corp|Corporation|Co(?!-)|Company|Ltd|Limited(?! [A-Z])|LLC|plc|Plc|PLC|AG|SA|S\.A"
    r"|NV|N\.V|SE|ASA|AB|Oyj|SpA|Group|Holdings?)\b(?:\.(?=\s*[a-z(<,'’]))?)+"
)
BRACKETED_CODE = re.compile(r"\s*[(<](?:[A-Za-z]+: ?)?([A-Z]{2,5})(?:\.[A-Z]+)?[)>]")
NEXT_NAME_WORD = re.compile(r" (?!C[EFOT]O\b|Chief|Chair|President|[QH]\d|FY|IPO|\w+day\b)([A-Z]\w+)")
LISTING = re.compile(
    r"\(.*?\)|/[A-Z]{2,3}/?$|\b(?:(?:Class|Cl) [A-C]|Common Stock|Ordinary Shares|ADR)\b|^(?:AB|PT|PJSC|OAO) ", re.I
)
# Phrases and notations in which a name's word does not mean its company.
NOT_A_NAME = re.compile(
    r"(?i:price target|target price|next (?:year|quarter|month|week)|dow jones|people['’]s bank"
    r"|amazon (?:rainforest|river))|[$€£]\d+\w|\b(?:Nasdaq|NASDAQ|NYSE|LSE|ASX): ?(?=[A-Z]{1,5}\b)"
)
SPELLED_OUT = {"corp": "corporation", "co": "company", "ltd": "limited", "inc": "incorporated"}
HOLDING_WORDS = frozenset("holdings holding group companies international worldwide com se spa nv tbk and".split())
# Each begins the names of several separate companies.
FAMILY_NAMES = frozenset(
    "adani bajaj hyundai lg mahindra mitsubishi mitsui reliance samsung sk sumitomo tata virgin".split()
)
ABBREVIATIONS = frozenset("ai am ap ar dc ev fx fy hq hr it la ny ok pc pe pm pr tv uk un us eu vp".split())
TRADE_WORDS = frozenset(
    """aerospace air airlines airways auto automotive bancorp bank beverage beverages brands capital cement chemical
    chemicals communications computer construction electric electronics energy enterprises entertainment finance
    financial foods gas health healthcare hotels industries insurance laboratories labs lines logistics marine media
    metals mining motor motors network networks oil paper partners petroleum pharma pharmaceuticals platforms power
    properties rail realty resorts resources retail securities semiconductor services shipping software solutions steel
    stores systems technologies technology telecom timber university video wholesale""".split()
)
# Places and everyday words that begin many names, and so stand for none of them alone.
VAGUE_WORDS = TRADE_WORDS | frozenset(
    """abu advanced africa african alaska allied america american analog angeles applied arab asia asian associated
    atlantic australia australian automatic banco bay best big black blue boston brazil british business california
    canada canadian central channel charles chicago china chinese citizens city coal commercial consolidated consumer
    continental credit daily data deutsche dhabi digital direct dollar dutch east eastern edison emirates equity euro
    europe european express extra fair federal fifth first florida france francisco free french future general george
    german global gold golden good grand great green grupo gulf henry high hindustan home hong host house india indian
    industrial interactive international iran irish israel james japan japanese john jpn kansas kong korea korean las
    life live london los market metro mexico mobile national natural new news nippon north northern norwegian old one
    open pacific pakistan paul people philip power premier prime principal public qatar real red republic rio robert
    royal russia russian saint san saudi scottish sea service shanghai silver singapore smart social societe south
    southern space standard star state sun super swiss taiwan tech texas the thomas time tokyo trade travel turkish uk
    union united universal us usa vegas wall washington waste water west western white william world york
    zealand""".split()
)
# Names that, in lower case, are just words.
EVERYDAY_NAMES = VAGUE_WORDS | frozenset(
    """alphabet apple arm ball bestbuy block booking boots box carnival carrier caterpillar chase coach continental
    crown delta discover discovery dish fox gap guess ing lime match meta mosaic nationwide next oracle orange outlook
    pool progressive prudential reliance ring sage shell sky slack snap southwest sprint square stripe subway target
    total travelers unity visa waters zoom""".split()
)


@lru_cache(maxsize=65536)
def fold(word: str) -> str:
    """A word without its case and accents."""
    return "and" if word[0] == "&" else "".join(filter(str.isalnum, anyascii(word).lower())) or word


def name_words(name: str) -> list[str]:
    return [fold(word) for word in WORD.findall(name)]


@lru_cache(maxsize=4096)
def name_forms(name: str) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """A name's folded, spaceless forms: full ones, short ones, and those that count only beside one of the others."""
    plain = LISTING.sub(" ", name).strip(" -,")
    spellings = [name, plain, basename(plain), basename(basename(plain))]
    if turned := re.fullmatch(r"(.+?) ?\((.+)\)", name):  # As an index writes it: "Lilly (Eli)".
        spellings.insert(0, f"{turned[2]} {turned[1]}")
    full = {"".join(name_words(name))}
    core = name_words(name)
    for words in map(name_words, spellings):
        words = words[1:] if words[:1] == ["the"] else words
        while words and not (len(words) == 1 and words[0] in VAGUE_WORDS):
            full.add("".join(core := words))
            if words[-1] not in HOLDING_WORDS:
                break
            words = words[:-1]
    for brief, whole in SPELLED_OUT.items():  # "News Corp" and "News Corporation" have no shorter form in common.
        if len(core) > 1 and core[-1] in (brief, whole):
            full |= {"".join(core[:-1]) + brief, "".join(core[:-1]) + whole}
    short, weak = set[str](), set[str]()
    for count in range(1, len(core)):
        start = "".join(core[:count])
        if core[count - 1] in ("of", "and", "de", "for", "s") or len(start) < 2 or start in VAGUE_WORDS:
            continue
        distinctive = len(start) > 3 and not VAGUE_WORDS.issuperset(core[:count]) and start not in EVERYDAY_NAMES
        (short if distinctive or TRADE_WORDS.issuperset(core[count:]) else weak).add(start)
    for words in (core, name_words(plain), name_words(plain)[: len(core) + 1]):
        for skipped in (("the", "of", "and", "s"), ("the", "of", "s")):
            initials = [word if word == "and" else word[0] for word in words if word not in skipped]
            if len(initials) > 1 and "".join(initials) not in VAGUE_WORDS:
                (short if len(initials) > 2 else weak).add("".join(initials).upper())
    return frozenset(full - {""}), frozenset(short), frozenset(weak)


@lru_cache(maxsize=1)
def dictionary() -> set[str]:
    """Webster's words, with proper nouns capitalised. Only a row that lacks its company's full name needs them."""
    from english_words import get_english_words_set

    return get_english_words_set(["web2"])


def is_everyday(word: str) -> bool:
    return word in EVERYDAY_NAMES or word in dictionary() or word.removesuffix("s") in dictionary()


@lru_cache(maxsize=4096)
def stand_ins(company: str) -> frozenset[str]:
    """The forms that may stand for a company whose full name is nowhere in the text: Goldman, Disney, Exxon, GM."""
    full, short, weak = name_forms(company)
    core = WORD.findall(re.sub("^[Tt]he ", "", LISTING.sub(" ", company).strip()))
    while core and "".join(map(fold, core)) != min(full, key=len):
        core.pop()
    forms = {form for form in short | weak if form.isupper() and form.lower() not in ABBREVIATIONS}
    for count in range(1, len(core)):
        start = "".join(map(fold, core[:count]))
        trade = all(fold(word) in TRADE_WORDS for word in core[count:]) and start not in ABBREVIATIONS | {"on"}
        if (start in short and (trade or not is_everyday(start))) or (count == 2 and core[1] == "s"):
            forms.add(start)
        elif count == 1 and len(start) == 3 and core[0].isupper() and not company.isupper():
            forms.add(core[0])
    parts = [word for word in core if len(word) > 1][-1:] + re.findall(r"^[A-Z][a-z]+(?=[A-Z])", company)
    if not {"of", "and"} & set(map(fold, core)) and (len(core) > 1 or len(parts) > 1):
        last = len(core) > 1 and core[-1] == "s"
        forms |= {fold(part) + "s" * last for part in parts if len(part) > 4 and not is_everyday(fold(part))}
    return frozenset(forms)


def find_forms(text: str, words: list[tuple[str, int, int]], forms: Iterable[str]) -> list[Span]:
    """Where runs of whole words spell one of the forms. A form in capitals must be in capitals in the text."""
    spans = []
    for form in forms:
        key = form.lower()
        for first in [index for index, word in enumerate(words) if key.startswith(word[0])]:
            spelled, start, end = words[first]
            for word, word_start, word_end in words[first + 1 : first + len(key)]:
                if not key.startswith(spelled + word) or word_start - end > 3:
                    break
                spelled, end = spelled + word, word_end
            if spelled == key and (form == key or text[start:end].replace("&amp;", "").isupper()):
                spans.append((start, end))
    return spans


def stands_alone(text: str, end: int) -> bool:
    """Whether a short form is not the start of another name, as "Tata" is in "Tata Steel"."""
    if not (following := NEXT_NAME_WORD.match(text, end)):
        return not re.match(r" & [A-Z]", text[end : end + 4])
    before = re.split(r"[.!?] |\n", text[max(0, end - 60) : end])[-1]
    after = re.split(r"[.!?] |\n", text[end : end + 60])[0]
    headline = not re.search(r" (?!after|about|despite|from|into|over|says|with)[a-z]{4}", before + after)
    return headline and fold(following[1]) not in VAGUE_WORDS


def stands_in(text: str, start: int, end: int) -> bool:
    """Whether a stand-in means the company here: "Toyota Camry" does, but "JP Morgan" and "Tata Sons" do not."""
    if text[start].islower():
        return text.islower() and not is_everyday(text[start:end])
    before = re.search(r"\b([A-Z][A-Za-z.]*)(?<![a-z]\.) (?:& )?$", text[max(0, start - 20) : start])
    if before and not (is_everyday(word := fold(before[1])) or word.endswith(("day", "ed", "ish", "ese"))):
        return False
    if not (following := NEXT_NAME_WORD.match(text, end)):
        return stands_alone(text, end)
    if fold(text[start:end]) in FAMILY_NAMES:
        return stands_alone(text, end) and following[1].endswith("s") and is_everyday(fold(following[1]))
    return stands_alone(text, end) or fold(following[1]) not in TRADE_WORDS


def find_ticker(text: str, words: list[tuple[str, int, int]], ticker: str) -> list[Span]:
    """A short alias in capitals: "$googl" and "Ikea" count, but "All" is not ALL, and "A cut" is not A."""
    spans = []
    for start, end in find_forms(text, words, [ticker.lower()]):
        written, marked = text[start:end], re.search(r"[($]$|[A-Z]{2}: ?$", text[max(start - 4, 0) : start])
        exact = written == ticker and (marked or (len(ticker) > 1 and not text.isupper()))
        if exact or text[start - 1 : start] == "$" or (len(ticker) > 2 and not is_everyday(fold(written))):
            spans.append((start, end))
    return spans


def find_name(text: str, words: list[tuple[str, int, int]], name: str) -> list[Span]:
    """A name in one of its full forms."""
    full, own = name_forms(name)[0], set(name_words(name))
    # The last is a possessive typed without its apostrophe.
    found = find_forms(text, words, full) or find_forms(
        text, words, [f"{form}s" for form in full - EVERYDAY_NAMES if len(form) > 6]
    )
    phrases = [match.span() for match in NOT_A_NAME.finditer(text) if match[0].lower() not in name.lower()]
    spans = []
    for start, end in found:
        pieces = text[start:end].split()
        # Words may be parted otherwise than in the name, as in "Space X". But "in Tel Aviv" does not hold Intel.
        parted = len(pieces) > 1 and not own.issuperset(name_words(text[start:end]))
        stray = parted and any(
            re.search(r",$|[a-z]{3}\.$", piece) or (piece.islower() and piece not in own) for piece in pieces[:-1]
        )
        if not (stray and len(own) < len(pieces)) and not any(a <= start < b or a < end <= b for a, b in phrases):
            spans.append((start, end))
    proper = [(a, b) for a, b in spans if not text[a:b].islower()]
    return proper or [
        (a, b) for a, b in spans if text.islower() or fold(text[a:b]) not in EVERYDAY_NAMES or text[a:b] == name
    ]


def find_mentions(text: str, company: str, aliases: Sequence[str] = ()) -> list[Span]:
    """The places where the text names the company, in order and without overlaps."""
    words = [(fold(match[0]), *match.span()) for match in WORD.finditer(text)]
    spans = find_name(text, words, company)
    spans = spans or [span for span in find_forms(text, words, stand_ins(company)) if stands_in(text, *span)]
    for alias in (*aliases, *BRACKETED_CODE.findall(company)):
        spans += (find_ticker if re.fullmatch(r"[A-Z]{1,5}", alias) else find_name)(text, words, alias)
    if not spans:
        return []
    spans = [(a, tail.end() if (tail := LEGAL_TAIL.match(text, b)) else b) for a, b in spans]
    codes = {code[1] for _, end in spans if (code := BRACKETED_CODE.match(text, end))} - {"IPO", "NYSE", "AI"}
    spans += find_forms(text, words, {code for code in codes if code.lower() not in VAGUE_WORDS})
    _, short, weak = name_forms(company)
    spans += [(a, b) for a, b in find_forms(text, words, short | weak) if text[a].isupper() and stands_alone(text, b)]
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


# ---------------------------------------------------------------- From a row to tokens

SURROGATE = re.compile("[\ud800-\udfff]")
# One character for one, so that offsets hold: typography and line ends then make no difference to an encoder.
PLAIN = str.maketrans("‘’“”\t\n\r\x0b\x0c\x85\xa0\u2009\u200b\u2028\u2029\u202f\ufeff", "''\"\"" + " " * 13)
# Three or more words in capitals, as in a wire's alerts. A cased vocabulary would cut them into meaningless pieces.
SHOUTED = re.compile(r"\b[A-Z]{2,}(?:[\W\d]{1,20}[A-Z]+\b){2,}")


def plain(text: str) -> str:
    """The text as an encoder reads it, with every character in its place."""
    return SHOUTED.sub(lambda run: run[0].lower(), text.translate(PLAIN))


def well_formed(text: str) -> str:
    return SURROGATE.sub("\ufffd", text)


def split_sentences(text: str) -> list[Span]:
    """Each sentence's [start, end) in characters, without the space around it."""
    spans = []
    for found in sentencex.get_sentence_boundaries("en", well_formed(text)):
        start, end = found["start_index"], found["end_index"]
        if sentence := text[start:end].strip():
            start = text.index(sentence, start)
            spans.append((start, start + len(sentence)))
    return spans


def check_row(row: object, task: Task) -> Row:
    """A copy of the row that is ready to encode."""
    if not isinstance(row, Mapping):
        raise RowError(f"a row must be an object with named fields, not {type(row).__name__}")
    for field, limit in (("text", MAX_TEXT), ("company", MAX_NAME))[: 1 + task.company]:
        if field not in row:
            raise RowError(f"no '{field}' field; the row has {list(row)[:10]}")
        if not isinstance(row[field], str):
            raise RowError(f"'{field}' must be a string, not {row[field]!r:.40}")
        if len(row[field]) > limit:
            raise RowError(f"'{field}' has {len(row[field]):,} characters; the limit is {limit:,}")
        if not row[field].strip():
            raise RowError(f"'{field}' is empty")
    fields = dict(row)
    if task.company and (aliases := row.get("aliases")) is not None:
        if isinstance(aliases, np.ndarray):  # As pandas gives a list that it read from Parquet.
            aliases = fields["aliases"] = aliases.tolist()
        if aliases == "" or aliases != aliases:  # An empty cell, or pandas' NaN for one.
            aliases = fields["aliases"] = []
        if not is_strings(aliases):
            raise RowError(f"'aliases' must be a list of strings, not {aliases!r:.40}")
        if len(aliases) > MAX_ALIASES or any(len(alias) > MAX_NAME for alias in aliases):
            raise RowError(f"'aliases' is limited to {MAX_ALIASES} names of {MAX_NAME} characters")
    return fields


@dataclass(frozen=True)
class Window:
    """What one forward pass reads."""

    ids: tuple[int, ...]
    first: int  # The passage's tokens start here,
    offsets: Sequence[int]  # and these are their places in the text.
    reads: np.ndarray  # (tokens, aspects or 1): the fixed weights with which the class head reads the tokens.

    @property
    def passage(self) -> slice:
        return slice(self.first, self.first + len(self.offsets))


@dataclass(frozen=True)
class Encoded:
    text: str
    windows: list[Window]
    mentioned: bool


class RowEncoder:
    """Turns rows into windows of tokens, for training and prediction alike."""

    def __init__(self, task: Task, base: str, revision: str | None) -> None:
        self.task = task
        self.tokenizer = Tokenizer.from_file(str(fetch(base, "tokenizer.json", revision)))
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.tokenizer.encode_special_tokens = True  # "</s>" in a passage is plain text.
        self.frame = self.tokenizer.encode("").ids
        added = self.tokenizer.get_added_tokens_decoder()
        special = {index: token.content.lower() for index, token in added.items() if token.special}
        self.control = {index for index, name in special.items() if "unk" not in name}
        self.mask = next((index for index, name in special.items() if "mask" in name), -1)
        if not task.decoder and (len(self.frame) != 2 or (task.company and self.mask < 0)):
            raise ModelError(f"{base} is not a masked-language encoder: its tokenizer lacks a start, end or mask token")

    def ids(self, text: str) -> list[int]:
        encoding = self.tokenizer.encode(well_formed(text), add_special_tokens=False)
        return [index for index in encoding.ids if index not in self.control]

    def tokens(self, text: str, mentions: list[Span]) -> tuple[list[int], list[int]]:
        """The text's token ids and offsets, with one mask token in place of each mention.

        An encoder thus never sees the name: it cannot lean on what it remembers of a company, or on how it is spelled.
        """
        text = well_formed(text) if self.task.decoder else plain(well_formed(text))
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        ends = [end for _, end in mentions]
        ids, offsets, masked = [], [], -1
        for index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            # A unigram vocabulary can spell a control token even when told that the text is plain.
            if index in self.control or not (self.task.decoder or text[start:end].strip()):
                continue
            at = bisect_right(ends, start)
            if at < len(mentions) and end > mentions[at][0]:
                if at != masked:
                    ids.append(self.mask)
                    offsets.append(mentions[at][0])
                    masked = at
                continue
            ids.append(index)
            offsets.append(max(start, end - 1))  # Its last character: the first may be the space before a sentence.
        return ids, offsets

    def encode(self, row: Row) -> Encoded:
        """A checked row's windows. An encoder has nothing to read where the company is not named."""
        text = row["text"]
        mentions = find_mentions(text, row["company"], row.get("aliases") or ()) if self.task.company else []
        if self.task.decoder:
            windows = self.decoder_windows(row)
        else:
            windows = self.encoder_windows(text, mentions) if mentions or not self.task.company else []
        return Encoded(text, windows, bool(mentions))

    def encoder_windows(self, text: str, mentions: list[Span]) -> list[Window]:
        ids, offsets = self.tokens(text, mentions)
        if not ids:  # Only invisible characters.
            ids, offsets = self.frame[1:], [0]
        marks = [at for at, index in enumerate(ids) if index == self.mask]
        room = self.task.max_tokens - 2
        starts = sentence_starts(text, offsets) if len(ids) > room else [0]
        windows = []
        for start, end in cut(len(ids), starts, room):
            picks = list(range(start, end))
            if marks and not start <= (near := marks[max(0, bisect_left(marks, end) - 1)]) < end:
                # The text may say only "the company": add the sentence that last named it, or else first does.
                sentence = bisect_right(starts, near)
                stop = starts[sentence] if sentence < len(starts) else len(ids)
                lead = range(max(starts[sentence - 1], near - LEAD // 2), min(stop, near + LEAD // 2))
                picks = sorted({*lead, *picks})
            body = [ids[at] for at in picks]
            reads = np.array([True, *(index == self.mask for index in body), False], np.float32)[:, None]
            window = (self.frame[0], *body, self.frame[1])
            windows.append(Window(window, 1, [offsets[at] for at in picks], reads / reads.sum()))
        return windows

    def decoder_windows(self, row: Row) -> list[Window]:
        before, _, after = str(self.task.prompt).partition("{text}")
        head = self.frame + self.ids(before.format(company=row["company"] if self.task.company else ""))
        tail, ends = self.ids(after), []
        for aspect in self.task.aspects:
            tail += self.ids(str(self.task.aspect_prompt).format(aspect=aspect))
            ends.append(len(tail) - 1)
        if (room := self.task.max_tokens - len(head) - len(tail)) < 16:
            raise RowError(f"the prompt leaves no room for the passage in the model's {self.task.max_tokens} tokens")
        ids, offsets = self.tokens(row["text"], [])
        windows = []
        for start, end in cut(len(ids), sentence_starts(row["text"], offsets), room):
            window = (*head, *ids[start:end], *tail)
            reads = np.zeros((len(window), len(ends)), np.float32)
            reads[np.array(ends) + len(window) - len(tail), range(len(ends))] = 1
            windows.append(Window(window, len(head), offsets[start:end], reads))
        return windows


def sentence_starts(text: str, offsets: list[int]) -> list[int]:
    return sorted({0, *(bisect_left(offsets, start) for start, _ in split_sentences(text))})


def cut(length: int, starts: list[int], room: int) -> Iterator[Span]:
    """Overlapping token ranges that cover the text, and that start and end with a sentence wherever they can."""
    start = 0
    while start + room < length:
        end = starts[bisect_right(starts, start + room) - 1]
        end = end if end > start + room // 2 else start + room
        yield start, end
        last = starts[bisect_left(starts, end) - 1]
        start = last if last >= end - room // 3 else end - room // 8
    yield start, length


# ---------------------------------------------------------------- From tokens to scores


def softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    shares = np.exp(logits - logits.max(axis, keepdims=True))
    return shares / shares.sum(axis, keepdims=True)


def read_out(scores: Any, reads: Any, passage: Any, task: Task, softmax: Callable[[Any, int], Any]) -> tuple[Any, Any]:
    """Class logits (..., aspects, classes) and evidence shares (..., tokens, aspects), from NumPy or PyTorch scores.

    The head gives each token an evidence score for each aspect, and then class scores. A decoder reads those at the end
    of each aspect's line. An encoder reads them at the first token and the mentions, and where the evidence lies.
    """
    count = len(task.aspects)
    votes = scores[..., count:].reshape(*scores.shape[:-1], -1, len(task.classes))
    evidence = softmax(
        scores[..., :count] - 1e9 * (1 - passage), -2
    )  # passage: (..., tokens, 1), 1 in it and 0 outside
    return ((reads if task.decoder else reads + evidence)[..., None] * votes).sum(-3), evidence


def layout(windows: Sequence[Window], width: int) -> tuple[np.ndarray, np.ndarray]:
    """`read_out`'s reads and passage for a batch of windows, padded to a width."""
    reads = np.zeros((len(windows), width, windows[0].reads.shape[1]), np.float32)
    passage = np.zeros((len(windows), width, 1), np.float32)
    for at, window in enumerate(windows):
        reads[at, : len(window.ids)], passage[at, window.passage] = window.reads, 1
    return reads, passage


def pick_windows(probs: np.ndarray, task: Task) -> np.ndarray:
    """For each aspect, the window with the least no-signal share, or failing such a class the surest one."""
    if task.no_signal is None:
        return probs.max(2).argmax(0)
    return probs[:, :, task.classes.index(task.no_signal)].argmin(0)  # probs: (windows, aspects, classes)


def batches[T](items: list[T], length: Callable[[T], int], budget: int) -> Iterator[list[T]]:
    """Runs of like length, each within a budget of padded tokens."""
    items = sorted(items, key=length, reverse=True)
    while items:
        size = max(1, budget // length(items[0]))
        yield items[:size]
        items = items[size:]


def import_bitsandbytes() -> None:
    """PEFT imports it for any adapter. On some CPUs it would then fetch a kernel from the Hub and run it."""
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None  # None makes an import of it fail.
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del modules["kernels"]
        if kernels:
            modules["kernels"] = kernels


def load_base(base: str, revision: str | None, task: Task, device: str, dtype: torch.dtype, **options: Any) -> Any:
    """The pretrained network as the task uses it."""
    import transformers

    import_bitsandbytes()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=False)
    if task.layers:
        config.num_hidden_layers = task.layers
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[: task.layers]
    if task.nf4:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, bnb_4bit_use_double_quant=True
        )
    loader = transformers.AutoModelForCausalLM if task.decoder else transformers.AutoModel
    options |= {"dtype": dtype, "device_map": {"": device}, "use_safetensors": True, "trust_remote_code": False}
    model = loader.from_pretrained(base, revision=revision, config=config, **options)
    if hasattr(model, "pooler"):
        model.pooler = None
    return model


def hidden_states(model: Any, sequences: Sequence[Sequence[int]]) -> torch.Tensor:
    """The last layer's states, (sequences, longest, hidden), of a network from `load_base`."""
    import torch

    unit = 1 if model.dtype == torch.float32 else 8  # Fewer shapes: half-precision kernels are compiled for each one.
    width = -(-max(map(len, sequences)) // unit) * unit
    mask = np.arange(width) < np.array([len(ids) for ids in sequences])[:, None]
    ids = np.full(mask.shape, model.config.pad_token_id or 0)
    ids[mask] = list(chain.from_iterable(sequences))
    inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
    tensors = {name: torch.from_numpy(array).to(model.device) for name, array in inputs.items()}
    return model.base_model(**tensors, use_cache=False).last_hidden_state


class TorchNetwork:
    """Any base on any device: float32 on a CPU, and half precision on a GPU."""

    def __init__(self, files: ModelFiles, device: str) -> None:
        import peft
        import torch

        try:
            torch.zeros(1, device=device)
        except (AssertionError, RuntimeError) as error:
            raise ModelError(f"device {device!r} cannot be used: {error}") from None
        dtype = torch.float32 if device == "cpu" else torch.float16
        base = load_base(files.base, files.revision, files.task, device, dtype)
        model = peft.get_peft_model(base, peft.LoraConfig.from_pretrained(str(files.paths[CONFIG].parent)))
        load_adapter(model, files)
        self.model = (model.get_base_model() if files.task.nf4 else model.merge_and_unload()).eval()
        head = load_file(files.paths[HEAD])
        self.head = {name: torch.from_numpy(head[name]).to(device) for name in ("weight", "bias")}
        self.budget = 1024 if device == "cpu" else 4096 if files.task.decoder else 16384

    def __call__(self, sequences: list[tuple[int, ...]]) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
        import torch

        for batch in batches(sequences, len, self.budget):
            with torch.inference_mode():
                scores = torch.nn.functional.linear(hidden_states(self.model, batch).float(), **self.head)
            if not scores.isfinite().all():
                raise ModelError("the model's scores overflowed half precision; use --device cpu")
            yield from zip(batch, scores.cpu().numpy(), strict=True)

    def write(self, ids: list[int], limit: int) -> list[int]:
        """A decoder's greedy continuation."""
        import torch

        prompt = torch.tensor([ids], device=self.model.device)
        written = self.model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=limit, do_sample=False
        )
        return written[0, len(ids) :].tolist()


def load_adapter(model: Any, files: ModelFiles) -> None:
    """Fill a PEFT model's adapter. PEFT itself would leave a missing tensor random."""
    import peft
    import safetensors.torch

    stored = safetensors.torch.load_file(files.paths[ADAPTER])
    wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    if {name: tensor.shape for name, tensor in stored.items()} != {name: t.shape for name, t in wanted.items()}:
        raise ModelError(f"{ADAPTER} does not fit the base {files.base}")
    peft.set_peft_model_state_dict(model, stored)


class Int8Graph:
    """Writes a BERT-shaped base, its merged adapter and the head as one int8 ONNX graph.

    Each token has its own activation scale, so that no row depends on another. Weights use 7 of their 8 bits, because
    CPUs without VNNI add pairs of products in 16 bits, which full-range weights would overflow.
    """

    VERSION = 2  # Raise it with any change to the graph, so that cached ones are rebuilt.
    FAMILIES = ("bert", "roberta", "xlm-roberta")

    def __init__(self, files: ModelFiles, config: Row) -> None:
        self.files, self.config = files, config
        self.base = safe_open(fetch(files.base, "model.safetensors", files.revision), "numpy")
        prefix = re.compile(r"^(?:bert|roberta)\.")
        stored = self.base.keys()
        self.names = {
            prefix.sub("", name).replace(".gamma", ".weight").replace(".beta", ".bias"): name for name in stored
        }
        self.adapter = load_file(files.paths[ADAPTER])
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def weight(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise ModelError(f"{ADAPTER} does not fit the base {self.files.base}, which has no {name}")
        return self.base.get_tensor(self.names[name]).astype(np.float32, copy=False)

    def merged(self, module: str) -> np.ndarray:
        weight = self.weight(f"{module}.weight")
        down, up = (self.adapter.pop(f"base_model.model.{module}.lora_{side}.weight", None) for side in "AB")
        if down is None or up is None or (len(up), down.shape[1]) != weight.shape:
            raise ModelError(f"{ADAPTER} does not fit the base {self.files.base} at {module}")
        scale = self.files.config["lora_alpha"] / self.files.config["r"]
        return weight + scale * up.astype(np.float32) @ down.astype(np.float32)

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and give its output's name. An input that is not a name becomes a constant."""
        from onnx import helper, numpy_helper

        names = []
        for value in inputs:
            if not isinstance(value, str):
                self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
            names.append(value if isinstance(value, str) else self.constants[-1].name)
        domain, _, kind = kind.rpartition(":")
        self.nodes.append(helper.make_node(kind, names, [f"n{len(self.nodes)}"], domain=domain, **attributes))
        return self.nodes[-1].output[0]

    def linear(self, x: str, modules: list[str], spread: np.ndarray | None = None) -> list[str]:
        """Each module's product with x, without its bias. `spread` is the expected size of x's channels."""
        op = self.op
        if spread is not None:  # A few channels are many times the rest: move part of that into the weights.
            x = op("Mul", x, 1 / spread)
        peak = op("Max", op("ReduceMax", op("Abs", x), [-1]), np.float32(1e-6))
        step, zero = np.float32(1 / 127), np.uint8(128)
        quantised = op("QuantizeLinear", op("Div", x, peak), step, zero)
        products = []
        for module in modules:
            weight = self.merged(module).T * (1 if spread is None else spread[:, None])  # (inputs, outputs)
            scale = np.maximum(np.abs(weight).max(0), 1e-12) / 63
            rounded = np.ascontiguousarray(np.rint(weight / scale), np.int8)
            product = op("com.microsoft:MatMulIntegerToFloat", quantised, rounded, step, scale, zero)
            products.append(op("Mul", product, peak))
        return products

    def norm(self, x: str, skip: str, module: str, bias: np.ndarray) -> str:
        total = self.op("Add", self.op("Add", x, bias), skip)
        gain, shift = self.weight(f"{module}.weight"), self.weight(f"{module}.bias")
        return self.op("LayerNormalization", total, gain, shift, epsilon=self.config["layer_norm_eps"])

    def layer(self, x: str, name: str, spreads: dict[str, np.ndarray]) -> str:
        parts = [f"{name}.attention.self.{part}" for part in ("query", "key", "value")]
        mix, up, down = f"{name}.attention.output.dense", f"{name}.intermediate.dense", f"{name}.output.dense"
        biases = np.concatenate([self.weight(f"{part}.bias") for part in parts])
        inputs = self.linear(x, parts, spreads.get(parts[0]))
        y = self.op("com.microsoft:MultiHeadAttention", *inputs, biases, num_heads=self.config["num_attention_heads"])
        x = self.norm(self.linear(y, [mix])[0], x, f"{name}.attention.output.LayerNorm", self.weight(f"{mix}.bias"))
        y = self.op("com.microsoft:BiasGelu", self.linear(x, [up], spreads.get(up))[0], self.weight(f"{up}.bias"))
        return self.norm(self.linear(y, [down])[0], x, f"{name}.output.LayerNorm", self.weight(f"{down}.bias"))

    def build(self) -> Any:
        from onnx import TensorProto, helper

        op, head = self.op, load_file(self.files.paths[HEAD])
        table = self.weight("embeddings.word_embeddings.weight").astype(np.float16)
        words = op("Cast", op("Gather", table, "ids"), to=TensorProto.FLOAT)
        first = 0 if self.config["model_type"] == "bert" else self.config["pad_token_id"] + 1
        table = self.weight("embeddings.position_embeddings.weight")[first:]
        places = op("Slice", table[None], [0], op("Shape", "ids", start=1), [1])
        x = self.norm(words, places, "embeddings.LayerNorm", self.weight("embeddings.token_type_embeddings.weight")[0])
        for index in range(self.files.task.layers or self.config["num_hidden_layers"]):
            x = self.layer(x, f"encoder.layer.{index}", head)
        if self.adapter:
            raise ModelError(f"{ADAPTER} does not fit the base {self.files.base}: it has more layers")
        scores = op("Add", op("MatMul", x, head["weight"].T), head["bias"])
        inputs = [helper.make_tensor_value_info("ids", TensorProto.INT64, ["rows", "tokens"])]
        outputs = [helper.make_tensor_value_info(scores, TensorProto.FLOAT, None)]
        graph = helper.make_graph(self.nodes, "finsent", inputs, outputs, self.constants)
        self.constants.clear()
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=9, opset_imports=opsets)


def compiled(files: ModelFiles, config: Row) -> Path:
    """The model's int8 graph, built on first use. The key covers the model, a local base and the graph's version."""
    weights = Path(files.base, "model.safetensors")
    stamp = f"{weights.resolve()} {weights.stat().st_mtime_ns}" if weights.exists() else ""
    key = hashlib.sha256(f"{files.digest} {stamp} {Int8Graph.VERSION}".encode()).hexdigest()[:24]
    path = Path(os.environ.get("FINSENT_CACHE") or user_cache_path("finsent")) / f"{key}.onnx"
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    with atomic(path) as file:
                        file.write(Int8Graph(files, config).build().SerializeToString())
    except OSError as error:
        raise OSError(f"cannot cache the compiled model ({error}); set FINSENT_CACHE to a writable folder") from None
    return path


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the path's place only once it is whole."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        with open(Path(folder, path.name), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


def load_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Its official builds report usage unless this is set before they load.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


class Int8Network:
    """The default on a CPU. Only windows of equal length share a batch, so that nothing is padded."""

    def __init__(self, files: ModelFiles, config: Row, threads: int) -> None:
        onnxruntime = load_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        # The graph is fused as written. Further fusion brings in SkipLayerNormalization, which is seven times slower.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_pattern = False  # It keeps a plan for every shape.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(compiled(files, config), options, ["CPUExecutionProvider"])
        self.threads = threads

    def run(self, batch: list[tuple[int, ...]]) -> Iterable[tuple[tuple[int, ...], np.ndarray]]:
        return zip(batch, self.session.run(None, {"ids": np.array(batch, np.int64)})[0], strict=True)

    def __call__(self, sequences: list[tuple[int, ...]]) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
        groups = groupby(sorted(sequences, key=len, reverse=True), len)
        work = [batch for _, equals in groups for batch in batches(list(equals), len, 384)]
        with ThreadPoolExecutor(self.threads) as pool:  # A batch on each core beats all cores on one batch.
            yield from chain.from_iterable(pool.map(self.run, work))


def best_device() -> str:
    """CUDA, MPS or the CPU. Asking PyTorch takes seconds, so it is asked only where there may be a GPU."""
    drivers = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "C:/Windows/System32/nvcuda.dll")
    if sys.platform != "darwin" and (version("torch").endswith("+cpu") or not any(map(os.path.exists, drivers))):
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def usable_cores() -> int:
    return os.process_cpu_count() or 1


# ---------------------------------------------------------------- The public class

WHY, WHY_NOT = "\nWhy:", "\nWhy not:"


def label_words(labels: Iterable[str]) -> str:
    """How a decoder continues its prompt, before any reason."""
    return " " + "; ".join(labels)


def extended(row: Row, added: Row) -> Row:
    """The row with the added fields. A field of its own with one of their names is kept as `input_<name>`."""
    result = {}
    for name, value in row.items():
        if name in added:
            while name in row:
                name = f"input_{name}"
        result[name] = value
    return result | added


def token_count(row: Encoded | None) -> int:
    return sum(len(window.ids) for window in row.windows) if row else 0


def chunked[T](items: Iterable[T], tokens: Callable[[T], int], hurry: Callable[[], bool] = bool) -> Iterator[list[T]]:
    """Chunks of bounded size, ended early when `hurry` says so."""
    chunk, total = [], 0
    for item in items:
        chunk.append(item)
        total += tokens(item)
        if len(chunk) >= CHUNK_ROWS or total >= CHUNK_TOKENS or hurry():
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


class FinSent:
    """A loaded model: `FinSent.from_pretrained().predict([{"company": ..., "text": ...}])`."""

    def __init__(self, files: ModelFiles, device: str | None, int8: bool, threads: int | None) -> None:
        self.task, self.id = files.task, files.digest[:8]
        self.encoder = RowEncoder(files.task, files.base, files.revision)
        self.device = device or best_device()
        config = json.loads(fetch(files.base, "config.json", files.revision).read_bytes())
        self.network: Int8Network | TorchNetwork
        if (
            int8
            and self.device == "cpu"
            and config["model_type"] in Int8Graph.FAMILIES
            and config["hidden_act"] == "gelu"
        ):
            self.network = Int8Network(files, config, threads or usable_cores())
        else:
            self.network = TorchNetwork(files, self.device)
        self.recent: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {}
        self.lock = threading.Lock()

    @classmethod
    def from_pretrained(
        cls,
        model: str | Path = HERE,
        *,
        revision: str | None = None,
        device: str | None = None,
        int8: bool = True,
        threads: int | None = None,
    ) -> FinSent:
        """Load a folder or a Hub id. `int8=False` gives float32 on a CPU; `threads` caps the int8 path's cores."""
        return cls(ModelFiles(model, revision), device, int8, threads)

    def predict(self, rows: Iterable[Mapping[str, Any]], *, explain: bool = False) -> list[Row]:
        """One output row for each row. A bad row raises `RowError` before any is labelled."""
        if isinstance(rows, Mapping | str):
            raise RowError("predict takes a list of rows; put a single row in a list")
        given, checked = list(rows), []
        for index, row in enumerate(given):
            try:
                checked.append(check_row(row, self.task))
            except RowError as error:
                raise RowError(f"row {index}: {error}") from None
        results: list[Row] = []
        for chunk in chunked(map(self.encoder.encode, checked), token_count):
            results += self.label(chunk, explain)
        return [extended(dict(row), added) for row, added in zip(given, results, strict=True)]

    def scores(self, windows: list[Window]) -> dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]]:
        """Class and evidence shares for each distinct window. Recent windows are not run again."""
        distinct = {window.ids: window for window in windows}
        with self.lock:
            found = {ids: self.recent[ids] for ids in distinct if ids in self.recent}
        for ids, scores in self.network([ids for ids in distinct if ids not in found]):
            reads, passage = layout([distinct[ids]], len(ids))
            logits, evidence = read_out(scores[: len(ids)], reads[0], passage[0], self.task, softmax)
            found[ids] = softmax(logits, 1), evidence[distinct[ids].passage]
        with self.lock:
            self.recent.update(found)
            for ids in list(islice(self.recent, max(0, len(self.recent) - 4096))):
                del self.recent[ids]
        return found

    def label(self, rows: list[Encoded], explain: bool = False) -> list[Row]:
        """The fields to add to each row."""
        if explain and not (self.task.decoder and self.task.reasons != "none"):
            raise ModelError("this model cannot explain: that takes a decoder trained with --reasons positive or both")
        scores = self.scores([window for row in rows for window in row.windows])
        results = []
        for row in rows:
            added: Row = {"model": self.id, "mentioned": row.mentioned} if self.task.company else {"model": self.id}
            added["aspects"] = describe(row.text, row.windows, [scores[w.ids] for w in row.windows], self.task)
            if explain:
                added["explanation"] = self.explain(row.windows, scores, added["aspects"])
            results.append(added)
        return results

    def explain(self, windows: list[Window], scores: dict[tuple[int, ...], Any], cells: Row) -> Row:
        """The reasons that a decoder writes for the head's labels, from the window that decided most of them."""
        assert isinstance(self.network, TorchNetwork)
        picks = pick_windows(np.stack([scores[window.ids][0] for window in windows]), self.task)
        ids = [
            *windows[np.bincount(picks).argmax()].ids,
            *self.encoder.ids(label_words(c["label"] for c in cells.values())),
        ]
        reasons = {}
        for field, cue in (("why", WHY), ("why_not", WHY_NOT))[: 1 + (self.task.reasons == "both")]:
            ids += self.encoder.ids(cue)
            reasons[field] = self.encoder.tokenizer.decode(self.network.write(ids, 80)).strip().partition("\n")[0]
            ids += self.encoder.ids(" " + reasons[field])
        return reasons


def describe(text: str, windows: list[Window], scores: list[tuple[np.ndarray, np.ndarray]], task: Task) -> Row:
    """A row's `aspects` field, from its windows' class and evidence shares."""
    silent = np.array([[[name == task.no_signal for name in task.classes]] * len(task.aspects)], float)
    probs = np.stack([shares for shares, _ in scores]) if windows else silent
    sentences: list[Span] = []
    cells = {}
    for index, (aspect, pick) in enumerate(zip(task.aspects, pick_windows(probs, task), strict=True)):
        shares = {name: round(share, 4) for name, share in zip(task.classes, probs[pick, index].tolist(), strict=True)}
        cell: Row = {"label": task.classes[probs[pick, index].argmax()], "probs": shares}
        if task.polarity:
            cell["score"] = round(shares[task.polarity[0]] - shares[task.polarity[1]], 4)
        if task.evidence:
            cell["evidence"] = None
            if cell["label"] != task.no_signal:
                sentences = sentences or split_sentences(text)
                owners = np.searchsorted([start for start, _ in sentences[1:]], windows[pick].offsets, "right")
                cell["evidence"] = list(sentences[np.bincount(owners, scores[pick][1][:, index]).argmax()])
        cells[aspect] = cell
    return cells


# ---------------------------------------------------------------- JSONL in, JSONL out


@dataclass
class Line:
    """One line of a JSONL file, with its value or what is wrong with it."""

    number: int
    text: str
    value: Any = None
    error: str | None = None
    encoded: Encoded | None = None


def open_text(path: str | Path) -> IO[str]:
    """A file, or stdin for "-". A broken byte becomes a surrogate, which `read_lines` blames on its own line."""
    stdin = str(path) == "-"
    return open(
        sys.stdin.fileno() if stdin else path, encoding="utf-8-sig", errors="surrogateescape", closefd=not stdin
    )


def read_lines(file: IO[str]) -> Iterator[Line]:
    """The lines that are not blank, parsed."""
    for number, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        line = Line(number, text.strip().lstrip("\ufeff"))  # Joined files have a mark at the start of each.
        if len(text) > MAX_LINE:
            while text and not text.endswith("\n"):
                text = file.readline(MAX_LINE)
            yield Line(number, "", error=f"the line is past the limit of {MAX_LINE:,} characters")
        elif line.text:
            try:
                line.value = json.loads(line.text)
            except (ValueError, RecursionError) as error:
                line.error = f"not JSON ({getattr(error, 'msg', 'too deep or too long')}); put one object on each line"
            if SURROGATE.search(line.text) or "\0" in line.text:
                line.error = "not UTF-8 text; save the file as UTF-8, uncompressed"
            yield line


def check_lines(lines: Iterable[Line], encoder: RowEncoder, encode: bool) -> Iterator[Line]:
    for line in lines:
        try:
            if line.error is None:
                row = check_row(line.value, encoder.task)
                line.encoded = encoder.encode(row) if encode else None
        except RowError as error:
            line.error = str(error)
        yield line


def read_ahead(lines: Iterator[Line]) -> Iterator[list[Line]]:
    """Chunks of lines, which a thread reads and tokenises while the model runs."""
    waiting: queue.SimpleQueue[Line | Exception | None] = queue.SimpleQueue()
    room, held = threading.Condition(), 0

    def size(line: Line) -> int:
        return max(len(line.text), MAX_TEXT // CHUNK_ROWS)

    def fill() -> None:
        nonlocal held
        try:
            for line in lines:
                with room:
                    while held >= MAX_TEXT:
                        room.wait()
                    held += size(line)
                waiting.put(line)
            waiting.put(None)
        except Exception as error:
            waiting.put(error)

    def drain() -> Iterator[Line]:
        nonlocal held
        while (line := waiting.get()) is not None:
            if isinstance(line, Exception):
                raise line
            with room:
                held -= size(line)
                room.notify()
            yield line

    threading.Thread(target=fill, daemon=True).start()
    arrived = drain()
    yield from ([line] for line in islice(arrived, 1))  # The first row at once, and later ones whenever input stalls.
    yield from chunked(arrived, lambda line: token_count(line.encoded) + len(line.text) // 64, waiting.empty)


def dumps(row: Row) -> bytes:
    """A JSONL line. A lone surrogate comes out as its JSON escape."""
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def render(line: Line, added: Row) -> bytes:
    """An output line. The input's own text is reused, so that even its numbers keep their spelling."""
    if line.error is not None:
        known = {"id": line.value["id"]} if isinstance(line.value, dict) and "id" in line.value else {}
        return dumps({"line": line.number, **known, "error": line.error})
    if added.keys() & line.value.keys():
        return dumps(extended(line.value, added))
    return line.text[:-1].encode() + b", " + dumps(added)[1:]


def skip_finished(
    output: IO[bytes], lines: Iterator[Line], model: FinSent, explain: bool
) -> tuple[Iterator[Line], int]:
    """Check an earlier run's rows against the input, and leave the file at their end.

    Each output row holds its input row and the model's hash, so the file is its own record of progress. This gives the
    lines that remain, and how many of the finished ones were errors.
    """
    names = ["model", *["mentioned"] * model.task.company, "aspects", *["explanation"] * explain]
    kept = errors = 0
    output.seek(0)
    for count, written in enumerate(output, 1):
        line = next(lines, None)
        if line is not None and not written.endswith(b"\n"):  # Cut short by a kill: it must open as this row would.
            whole = render(line, dict.fromkeys(names))
            opening = whole if line.error else whole[: whole.rindex(b'"model": ') + 9]
            if opening.startswith(written) or written.startswith(opening):
                lines = chain([line], lines)
                break
        try:
            row = json.loads(written)
            added = {name: row.get(name) for name in names}
        except AttributeError, ValueError:
            added = {}
        if line is not None and line.error is None and added.get("model") not in (None, model.id):
            raise ModelError(f"{output.name} has rows from model {added['model']}, not {model.id}; name a new output")
        if line is None or written != render(line, added):
            raise RowError(f"row {count} of {output.name} is not from this input and these options; name a new output")
        kept += len(written)
        errors += line.error is not None
    output.truncate(kept)
    output.seek(kept)
    return lines, errors


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuse to work on an output that another run is writing."""
    try:
        lock = FileLock(path.with_name(f".{path.name}.lock")).acquire(blocking=False)
    except Timeout:
        raise OSError(f"another run is writing {path}") from None
    with lock:
        yield


def label_file(model: FinSent, source: IO[str], output: IO[bytes], resume: bool = False, explain: bool = False) -> int:
    """Label a JSONL stream, and give the number of bad rows."""
    lines, errors = read_lines(source), 0
    if resume:  # Finished rows are not tokenised again, except that a decoder's prompt can itself be a row's error.
        lines, errors = skip_finished(output, check_lines(lines, model.encoder, model.task.decoder), model, explain)
    with tqdm(unit=" rows", disable=None) as progress:
        for chunk in read_ahead(check_lines(lines, model.encoder, True)):
            added = iter(model.label([line.encoded for line in chunk if line.encoded], explain))
            for line in chunk:
                output.write(render(line, next(added) if line.encoded else {}))
                if line.error:
                    errors += 1
                    progress.write(f"line {line.number}: {line.error}", file=sys.stderr)
            output.flush()
            progress.update(len(chunk))
    return errors


def run_command(work: Callable[[], int | None]) -> None:
    """Run a script's work, and end with its status: 2 for an error, which is one line and no traceback."""
    warnings.simplefilter("ignore")
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which Python reports as leaked after `os._exit`.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        status = work()
    except BrokenPipeError:
        os._exit(141)  # As SIGPIPE would. A normal exit would flush the pipe again, and complain.
    except KeyboardInterrupt:
        os._exit(130)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(2)  # Without waiting for a thread that is reading stdin.
    sys.exit(status)


def positive(value: str) -> int:
    """An argparse type."""
    if (number := int(value)) < 1:
        raise ValueError(value)
    return number


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default=HERE, help="a model folder or Hub id (default: the files beside this script)"
    )
    parser.add_argument("--revision", help="the Hub model's branch, tag or commit")
    parser.add_argument("--device", help="cpu, cuda, cuda:1 or mps (default: the best one here)")
    parser.add_argument(
        "--no-int8", dest="int8", action="store_false", help="use float32 on a CPU: several times slower"
    )
    parser.add_argument("--threads", type=positive, help="CPU cores for the int8 path (default: all)")


def model_options(args: argparse.Namespace) -> Row:
    """The arguments of `FinSent.from_pretrained` among a script's options."""
    return {name: getattr(args, name) for name in ("model", "revision", "device", "int8", "threads")}


def main() -> None:
    parser = argparse.ArgumentParser(description="Label each row's text for its company: JSONL in, JSONL out.")
    parser.add_argument("input", nargs="?", default="-", help="a JSONL file (default: stdin)")
    parser.add_argument("--output", type=Path, help="write here instead of stdout, and resume an unfinished run")
    parser.add_argument("--explain", action="store_true", help="add reasons; needs a decoder trained with --reasons")
    add_model_options(parser)
    args = parser.parse_args()

    def work() -> int:
        source = open_text(args.input)
        model = FinSent.from_pretrained(**model_options(args))
        if args.output is None:
            return min(1, label_file(model, source, sys.stdout.buffer, False, args.explain))
        with sole_writer(args.output), open(args.output, "a+b") as output:
            return min(1, label_file(model, source, output, True, args.explain))

    run_command(work)


if __name__ == "__main__":
    main()
