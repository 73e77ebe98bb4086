"""The network under training: a base, its LoRA adapter and the head, with their loss."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dataset import Example
from predict import RowEncoder, Window, hidden_states, layout, pick_windows, read_out
from reasons import ReasonMatcher, continuation, writing_loss

Item = tuple[Example, list[Window]]
EVIDENCE_WEIGHT = 0.4


def bounds(rows: Sequence[list[Window]]) -> list[int]:
    """Where each row's windows start in a batch, and where the last row's end."""
    return list(accumulate(map(len, rows), initial=0))


class Learner(nn.Module):
    def __init__(self, model: Any, encoder: RowEncoder, signal_weight: float, label_words: bool) -> None:
        super().__init__()
        self.model, self.encoder, self.task, self.label_words = model, encoder, encoder.task, label_words
        aspects, classes = len(self.task.aspects), len(self.task.classes)
        # Per token: an evidence score for each aspect, then class scores, which a decoder's aspects share.
        self.head = nn.Linear(model.config.hidden_size, aspects + classes * (1 if self.task.decoder else aspects))
        nn.init.normal_(self.head.weight, std=0.002)
        weights = [1 if self.task.no_signal in (None, name) else signal_weight for name in self.task.classes]
        self.class_weights: Tensor = nn.Buffer(torch.tensor(weights), persistent=False)
        self.matcher: ReasonMatcher | None = None

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.head.weight.device)

    def run(self, windows: Sequence[Window], tails: Sequence[list[int]]) -> tuple[Tensor, Tensor, Tensor]:
        """The windows' hidden states, class logits and evidence shares.

        A tail comes after the tokens that the head reads, so a decoder's causal mask hides it from them.
        """
        hidden = hidden_states(self.model.get_base_model(), [[*w.ids, *t] for w, t in zip(windows, tails, strict=True)])
        reads, passage = map(self.tensor, layout(windows, hidden.shape[1]))
        with torch.autocast(hidden.device.type, enabled=False):
            return hidden, *read_out(self.head(hidden.float()), reads, passage, self.task, torch.softmax)

    def picks(self, logits: Tensor, rows: Sequence[list[Window]]) -> np.ndarray:
        """The window that prediction would take for each row and aspect, by its place in the batch."""
        probs = logits.detach().softmax(2).cpu().numpy()
        return np.stack([at + pick_windows(probs[at:end], self.task) for at, end in pairwise(bounds(rows))])

    def forward(self, items: Sequence[Item]) -> Tensor:
        """The loss, summed over the rows."""
        examples, rows = [example for example, _ in items], [own for _, own in items]
        windows, firsts = [window for own in rows for window in own], bounds(rows)[:-1]
        tails: list[list[int]] = [[] for _ in windows]
        if self.label_words:
            end = int(np.ravel(self.model.config.eos_token_id)[0])
            for first, example in zip(firsts, examples, strict=True):
                tails[first] = continuation(example, self.encoder, end)
        hidden, logits, evidence = self.run(windows, tails)

        # A cell with evidence learns from the window that holds most of it.
        picks, keyed = self.picks(logits, rows), np.zeros(evidence.shape, bool)
        for row, (first, (example, own)) in enumerate(zip(firsts, items, strict=True)):
            offsets = [np.array(window.offsets) for window in own]
            for aspect, (start, end) in example.evidence.items():
                inside = [(start <= places) & (places < end) for places in offsets]
                if inside[home := int(np.argmax([mask.sum() for mask in inside]))].any():
                    picks[row, aspect] = first + home
                    keyed[first + home, own[home].passage, aspect] = inside[home]
        cells = logits[picks, range(picks.shape[1])].flatten(0, 1)
        targets = self.tensor(np.concatenate([example.targets for example in examples]))
        found = ((evidence * self.tensor(keyed)).sum(1) + 1e-6).log() * self.tensor(keyed).any(1)
        loss = F.cross_entropy(cells, targets, self.class_weights, reduction="sum") - EVIDENCE_WEIGHT * found.sum()
        loss = loss / len(self.task.aspects)

        if any(tails):
            loss = loss + writing_loss(self.model, hidden, [len(window.ids) for window in windows], tails)
        if self.matcher is not None:
            states = torch.stack([hidden[at, : len(windows[at].ids)].float().mean(0) for at in firsts])
            loss = loss + self.matcher(states, examples)
        return loss

    @torch.no_grad()
    def soften(self, temperature: float) -> None:
        """Divide the class logits, within the head's own weights. No window's label changes."""
        for weights in (self.head.weight, self.head.bias):
            weights[len(self.task.aspects) :] /= temperature

    @torch.no_grad()
    def logits(self, rows: Sequence[list[Window]]) -> np.ndarray:
        """Each row's logits, (rows, aspects, classes)."""
        windows = [window for own in rows for window in own]
        logits = self.run(windows, [[]] * len(windows))[1]
        return logits.cpu().numpy()[self.picks(logits, rows), range(len(self.task.aspects))]
