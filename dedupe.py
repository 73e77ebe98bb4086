"""Find syndicated copies: passages that repeat an earlier one on the same company, and change none of its facts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import chain

from predict import WORD, fold

RUN = 3  # Words in a compared sequence.
SHARE = 0.7  # Of a copy's sequences, at least this share is in the original.
WINDOW = timedelta(days=3)  # The same words after longer than this are news again, as in a monthly notice.
RECENT = 8  # Passages remembered for each sequence, so that boilerplate does not make the work quadratic.
# Stories written from a template differ in little but their figures and these words.
TURNS = frozenset(
    """above accept accepted accepts ahead approve approved approves bad bearish beat beats behind below best better
    boost boosted boosts bought bullish buy buys climb climbed climbs confirm confirmed confirms cut cuts decline
    declined declines decrease decreased decreases deficit denied denies deny down downgrade downgraded downgrades drop
    dropped drops exceed exceeded exceeds fail failed fails fall fallen falling falls fell fewer gain gained gains good
    grew grow grows growth halt halted halts high higher improve improved increase increased increases jump jumped jumps
    less lift lifted lifts lose loses loss losses lost low lower lowered lowers miss missed misses more negative never
    no not outperform plunge plunged plunges positive profit profits raise raised raises reduce reduced reduces reject
    rejected rejects resume resumed resumes rise risen rises rising rose sank sell sells shrank slid slump slumped soar
    soared sold strong stronger surge surged surges surplus t tumble tumbled underperform up upgrade upgraded upgrades
    weak weaker win wins won worse worst""".split()
)


@dataclass(frozen=True)
class Facts:
    words: frozenset[str]
    figures: frozenset[str]
    turns: Counter[str]

    @classmethod
    def of(cls, words: list[str]) -> Facts:
        figures = frozenset(word for word in words if not word.isalpha())
        return cls(frozenset(words), figures, Counter(filter(TURNS.__contains__, words)))

    def repeats(self, original: Facts, names: set[str]) -> bool:
        """A copy may be cut short or gain a dateline, but it may not swap a figure, bring a name or take a new turn."""
        same_figures = self.figures <= original.figures or self.figures >= original.figures
        return same_figures and names <= original.words and self.turns <= original.turns


def inner_names(written: list[str], shared: list[bool]) -> set[str]:
    """The capitalised words from the first shared sequence to the last, which leaves out a dateline or a byline."""
    inner = written[shared.index(True) : len(written) - shared[::-1].index(True)]
    return {fold(word) for word in inner if word[0].isupper()}


def originals(passages: Sequence[tuple[str, datetime | None]]) -> Iterator[int]:
    """For each (text, time), earliest first, the index of the passage that it copies, or else its own."""
    holders: dict[int, tuple[int, ...]] = {}
    facts: dict[int, Facts] = {}
    for index, (text, moment) in enumerate(passages):
        written = WORD.findall(text.replace("%", " percent").replace("per cent", "percent"))
        words = list(map(fold, written))
        runs = list(map(hash, zip(*(words[skip:] for skip in range(RUN)), strict=False))) or [hash(tuple(words))]
        own, distinct = Facts.of(words), set(runs)
        votes = Counter(chain.from_iterable(map(holders.__getitem__, distinct & holders.keys())))
        for other in sorted(other for other, count in votes.items() if count >= SHARE * len(distinct)):
            earlier = passages[other][1]
            recent = not (moment and earlier) or moment - earlier <= WINDOW
            if recent and own.repeats(facts[other], inner_names(written, [other in holders.get(r, ()) for r in runs])):
                yield other
                break
        else:
            facts[index] = own
            holders.update({run: (index, *holders.get(run, ())[: RECENT - 1]) for run in distinct})
            yield index
