"""The network under training: a base, its LoRA adapter and the head, with their loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dataset import Example
from predict import RowEncoder, Window, hidden_states, pick_windows, read_out
from reasons import ReasonMatcher, continuation, writing_loss

Item = tuple[Example, list[Window]]
EVIDENCE_WEIGHT = 0.4


class Learner(nn.Module):
    def __init__(self, model: Any, encoder: RowEncoder, signal_weight: float, label_words: bool) -> None:
        super().__init__()
        self.model, self.encoder, self.task, self.label_words = model, encoder, encoder.task, label_words
        aspects, classes = len(self.task.aspects), len(self.task.classes)
        # Per token: an evidence score for each aspect, then class scores, which a decoder's aspects share.
        self.head = nn.Linear(model.config.hidden_size, aspects + classes * (1 if self.task.decoder else aspects))
        nn.init.normal_(self.head.weight, std=0.002)
        weights = [1 if self.task.no_signal in (None, name) else signal_weight for name in self.task.classes]
        self.class_weights = nn.Buffer(torch.tensor(weights), persistent=False)
        self.matcher: ReasonMatcher | None = None

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.head.weight.device)

    def run(self, windows: Sequence[Window], tails: Sequence[list[int]]) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Hidden states, and each window's class logits and evidence shares.

        A tail comes after the tokens that the head reads, so a decoder's causal mask hides it from them.
        """
        hidden = hidden_states(self.model.get_base_model(), [[*w.ids, *t] for w, t in zip(windows, tails, strict=True)])
        with torch.autocast(hidden.device.type, enabled=False):
            pairs = zip(self.head(hidden.float()), windows, strict=True)
            return hidden, [read_out(scores, self.tensor(w.reads), w, self.task, torch.softmax) for scores, w in pairs]

    def merge(self, outputs: list[tuple[Tensor, Tensor]], fixed: dict[int, int]) -> Tensor:
        """A row's logits, (aspects, classes): each aspect's from the window in `fixed`, or as prediction picks it."""
        logits = torch.stack([window_logits for window_logits, _ in outputs])
        picks = pick_windows(logits.detach().softmax(2).cpu().numpy(), self.task)
        return logits[[fixed.get(aspect, int(pick)) for aspect, pick in enumerate(picks)], range(len(picks))]

    def forward(self, items: Sequence[Item]) -> Tensor:
        """The loss, summed over the rows."""
        windows = [window for _, own in items for window in own]
        tails: list[list[int]] = [[] for _ in windows]
        firsts = np.cumsum([0, *(len(own) for _, own in items)])[:-1].tolist()
        if self.label_words:
            end = int(np.ravel(self.model.config.eos_token_id)[0])
            for first, (example, _) in zip(firsts, items, strict=True):
                tails[first] = continuation(example, self.encoder, end)
        hidden, outputs = self.run(windows, tails)
        loss = torch.stack(
            [self.row_loss(*item, outputs[at : at + len(item[1])]) for at, item in zip(firsts, items, strict=True)]
        ).sum()
        if any(tails):
            loss = loss + writing_loss(self.model, hidden, [len(window.ids) for window in windows], tails)
        if self.matcher is not None:
            states = torch.stack([hidden[at, : len(windows[at].ids)].float().mean(0) for at in firsts])
            loss = loss + self.matcher(states, [example for example, _ in items])
        return loss

    def row_loss(self, example: Example, windows: list[Window], outputs: list[tuple[Tensor, Tensor]]) -> Tensor:
        homes, terms = {}, []
        for aspect, (start, end) in example.evidence.items():
            inside = [(start <= np.array(window.offsets)) & (np.array(window.offsets) < end) for window in windows]
            home = int(np.argmax([mask.sum() for mask in inside]))
            if inside[home].any():
                homes[aspect] = home
                terms.append(
                    -EVIDENCE_WEIGHT * (outputs[home][1][self.tensor(inside[home]), aspect].sum() + 1e-6).log()
                )
        logits = self.merge(outputs, homes)
        terms.append(F.cross_entropy(logits, self.tensor(example.targets), self.class_weights, reduction="sum"))
        return torch.stack(terms).sum() / len(self.task.aspects)

    @torch.no_grad()
    def soften(self, temperature: float) -> None:
        """Divide the class logits, within the head's own weights. No window's label changes."""
        for weights in (self.head.weight, self.head.bias):
            weights[len(self.task.aspects) :] /= temperature

    @torch.no_grad()
    def logits(self, rows: Sequence[list[Window]]) -> list[np.ndarray]:
        """Each row's logits, (aspects, classes)."""
        windows = [window for own in rows for window in own]
        outputs = iter(self.run(windows, [[]] * len(windows))[1])
        return [self.merge([next(outputs) for _ in own], {}).cpu().numpy() for own in rows]
