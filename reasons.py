"""Training-only losses that learn from a row's `why` and `why_not`. Prediction never sees a reason."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dataset import Example
from predict import WHY, WHY_NOT, RowEncoder, label_words

FIELDS = {"none": (), "positive": ("why",), "both": ("why", "why_not")}
MAX_REASON = 96  # Tokens: room for two long sentences.


def continuation(example: Example, encoder: RowEncoder, end: int) -> list[int]:
    """What a decoder learns to write after its prompt: the labels, then why, then why not."""
    task = encoder.task
    if not example.targets.any(1).all():  # The words would not line up with the aspects.
        return []
    ids = encoder.ids(label_words(task.classes[index] for index in example.targets.argmax(1)))
    for field, cue in zip(FIELDS[task.reasons], (WHY, WHY_NOT), strict=False):
        if reason := " ".join((example.row.get(field) or "").split()):
            ids += encoder.ids(cue) + encoder.ids(f" {reason}")[:MAX_REASON]
    return [*ids, end]


def writing_loss(model: Any, hidden: Tensor, starts: list[int], continuations: list[list[int]]) -> Tensor:
    """The language-model loss on the continuations: a mean over each one's tokens, summed over them."""
    states = torch.cat(
        [row[at - 1 : at - 1 + len(ids)] for row, at, ids in zip(hidden, starts, continuations, strict=True)]
    )
    targets = torch.tensor([index for ids in continuations for index in ids], dtype=torch.long, device=hidden.device)
    weights = torch.tensor([1 / len(ids) for ids in continuations for _ in ids], device=hidden.device)
    return (F.cross_entropy(model.get_output_embeddings()(states).float(), targets, reduction="none") * weights).sum()


class ReasonMatcher(nn.Module):
    """For an encoder: from a row's state, pick out its own reasons among those of all rows, for and against.

    A reason is the mean of its words' frozen embeddings, so the objective costs no second pass through the network.
    """

    def __init__(self, examples: Sequence[Example], encoder: RowEncoder, embeddings: Tensor, hidden: int) -> None:
        super().__init__()
        self.fields = FIELDS[encoder.task.reasons]
        texts = sorted({text for example in examples for field in self.fields if (text := example.row.get(field))})
        self.index = {text: index for index, text in enumerate(texts)}
        bank = torch.stack([embeddings[encoder.ids(f" {text}") or [0]].float().mean(0) for text in texts])
        self.bank = nn.Buffer(F.normalize(bank - bank.mean(0)), persistent=False)  # Centred: less of what all share.
        self.queries = nn.ModuleDict({field: nn.Linear(hidden, bank.shape[1]) for field in self.fields})

    def forward(self, states: Tensor, examples: Sequence[Example]) -> Tensor:
        loss = states.new_zeros(())
        for field in self.fields:
            targets = torch.tensor(
                [self.index.get(e.row.get(field) or "", -100) for e in examples], device=states.device
            )
            logits = 20 * F.normalize(self.queries[field](states)) @ self.bank.T  # (rows, reasons)
            loss = loss + F.cross_entropy(logits.float(), targets, reduction="sum")
        return 0.1 * loss / len(self.fields)  # It starts near ln(reasons), about ten times the label's loss.
