"""Read a watch-list, and find its companies in a text.

One Aho-Corasick pass finds every spelling of every company. `name_context` then judges those that have other meanings.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from pathlib import Path

from ahocorasick_rs import AhoCorasick

from name_context import INDEXES, Need, Place, is_personal, is_word
from predict import (
    HOLDING_WORDS,
    MAX_ALIASES,
    MAX_NAME,
    TRADE_WORDS,
    VAGUE_WORDS,
    WORD,
    RowError,
    Span,
    fold,
    is_strings,
    name_forms,
    name_words,
    stands_alone,
)
from tables import is_blank, read_table

ALIAS_BREAK = re.compile(r"[;|\n]|,(?! *(?:Inc|Corp|Co|Ltd|LLC|plc|PLC|S\.?A|N\.?V)\b)")
TICKER = re.compile(r"(?:([A-Z]+) ?: ?)?\$?([A-Z0-9]+)((?:[./-][A-Z0-9]+)?)(?: [A-Z]{2}(?: EQUITY)?)?")
SPLIT_WORDS = re.compile(f"({WORD.pattern})")
GAP = re.compile(r"[.,!]?[^\S\n]*\n?[^\S\n]*|[-‐‑–'’/·*]")  # What may lie between the words of a name.
TICKER_GAP = re.compile("[./-]")
ENDINGS = {"corp": "corporation", "corporation": "corp", "co": "company", "company": "co"}
DROPPED = VAGUE_WORDS | {"scientific", "materials", "management"}  # The news leaves these off the end of a name.


@dataclass(frozen=True)
class Company:
    name: str
    ticker: str | None = None
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Form:
    """One spelling of a company, and what it takes for that spelling to count."""

    company: Company
    key: str  # Folded, with no spaces.
    need: Need
    capitals: bool = False
    ticker: bool = False

    @property
    def marks(self) -> str | None:
        """The listed ticker, if this form spells it."""
        return (self.company.ticker or "") if self.ticker else None


@dataclass
class Match:
    company: Company
    spans: list[Span] = field(default_factory=list)
    aliases: list[str] = field(default_factory=list)  # With these, the model finds the same mentions.


def split_aliases(value: object) -> list[str]:
    """A list of names, or a cell that holds some."""
    if is_blank(value):
        return []
    if isinstance(value, str):
        listed = value.strip().startswith("[")  # As pandas writes a list.
        value = [name[1:-1] for name in re.findall(r"'.*?'|\".*?\"", value)] if listed else ALIAS_BREAK.split(value)
    if not isinstance(value, list) or not is_strings(value):
        raise RowError(f"'aliases' must be names with semicolons between them, not {value!r:.40}")
    return [" ".join(name.split()) for name in value if name.strip()]


def read_company(row: dict[str, object]) -> Company:
    if is_blank(row.get("company")) or not name_words(name := " ".join(str(row["company"]).split())):
        raise RowError(f"'company' is empty or missing; the row has {list(row)[:10]}")
    aliases = split_aliases(row.get("aliases"))
    if len(aliases) > MAX_ALIASES // 2 or max(map(len, [name, *aliases])) > MAX_NAME:
        raise RowError(f"a company is limited to {MAX_ALIASES // 2} aliases, and a name to {MAX_NAME} characters")
    return Company(name, None if is_blank(row.get("ticker")) else str(row["ticker"]).strip().upper(), tuple(aliases))


def read_watchlist(path: Path, columns: dict[str, str]) -> list[Company]:
    """The companies, each once. Any bad row is an error, since a company left out would seem to have no news."""
    companies: dict[str, Company] = {}
    for line in read_table(path, columns):
        try:
            if line.error:
                raise RowError(line.error)
            if missing := [name for key, name in columns.items() if name not in (key, "") and key not in line.value]:
                raise RowError(f"no column is named '{missing[0]}'")
            company = read_company(line.value)
        except RowError as error:
            raise ValueError(f"{path}, line {line.number}: {error}") from None
        first = companies.get(company.name, company)
        second_ticker = [company.ticker] if first.ticker and company.ticker not in (None, first.ticker) else []
        aliases = tuple(dict.fromkeys(filter(None, [*first.aliases, *company.aliases, *second_ticker])))
        companies[company.name] = Company(company.name, first.ticker or company.ticker, aliases)
    if not companies:
        raise ValueError(f"{path} lists no company")
    return list(companies.values())


def word_need(word: str) -> Need:
    """What a name of one word takes to count."""
    if is_personal(word):
        return Need.CUE
    return Need.BUSINESS if is_word(word) else Need.NO_PERSON


def is_acronym(key: str, name: str) -> bool:
    """Whether the name has this short word in capitals. In a list that is all in capitals, that says nothing."""
    shouted = name.isupper() and len(name) > 4 and len(key) > 3
    return len(key) < 5 and key.isalpha() and key.upper() in WORD.findall(name) and not shouted


def full_forms(company: Company, name: str) -> Iterator[Form]:
    words = name_words(name)
    for key in name_forms(name)[0]:
        if key in INDEXES or (key.endswith("international") and words[-1] in HOLDING_WORDS - {"international"}):
            yield Form(company, key, Need.CUE)  # "North American International Auto Show" is not AIG.
        elif key not in words:
            yield Form(company, key, Need.NOTHING)
            for ending in (ending for ending in ENDINGS if ending in words and key.endswith(ending)):
                yield Form(company, key.removesuffix(ending) + ENDINGS[ending], Need.NOTHING)
        elif is_acronym(key, name):  # "AES" is also a cipher.
            whole = len(words) == 1 and not is_word(key)
            yield Form(company, key, Need.NOTHING if whole else Need.BUSINESS, capitals=True)
        else:  # Without its "Group" or "International", a name is more often a place or another firm.
            yield Form(company, key, max(word_need(key), Need.BUSINESS if HOLDING_WORDS & set(words) else Need.NOTHING))


def short_forms(company: Company, name: str) -> Iterator[Form]:
    """A name's first words, and its initials."""
    full, short, weak = name_forms(name)
    words, core = name_words(name), min(full, key=len, default="")
    for key in sorted(short | weak):
        if key.lower() in INDEXES:
            need = Need.OTHER_MENTION
        elif key.isupper():  # Initials have many meanings, so they count alone only as "P&G", or as the ticker too.
            need = Need.BUSINESS if "AND" in key else Need.CUE if key == company.ticker else Need.OTHER_MENTION
        elif (
            key not in words
        ):  # "Las Vegas" is not Las Vegas Sands, though "Thermo Fisher" is Thermo Fisher Scientific.
            rest = core.removeprefix(key)
            vague = key in weak or (is_word(rest) and rest not in DROPPED)
            need = Need.OTHER_MENTION if vague else Need.BUSINESS if rest in DROPPED else Need.CUE
        elif is_acronym(key, name):
            need = Need.CUE
        elif word_need(key) == Need.NO_PERSON:
            need = Need.ALONE
        else:
            others = {word for word in words if word != key and word in core}
            rare = not is_personal(key) and not any(is_word(word) or is_personal(word) for word in others)
            need = Need.CUE if others <= TRADE_WORDS or rare else Need.OTHER_MENTION  # Ford and Berkshire; not Morgan.
        yield Form(company, key.lower(), need, capitals=key.isupper() or is_acronym(key, name))


def part_forms(company: Company, name: str) -> Iterator[Form]:
    """The family name of "Walt Disney" or "Lilly (Eli)", and the first half of "ExxonMobil"."""
    words, core = name_words(name), min(name_forms(name)[0], key=len, default="")
    for word in words:
        before = core.removesuffix(word)
        named = len(word) > 3 and word not in VAGUE_WORDS and word not in ENDINGS
        if named and core.endswith(word) and (0 < len(before) < 5 or is_personal(before)):
            vague = Need.CUE if word == words[0] else Need.OTHER_MENTION
            yield Form(company, word, Need.ALONE if word_need(word) == Need.NO_PERSON else vague)
    if (half := re.match(r"([A-Z][a-z]{4,})[A-Z]", name)) and word_need(half[1].lower()) == Need.NO_PERSON:
        yield Form(company, half[1].lower(), Need.ALONE)


def ticker_forms(company: Company, ticker: str) -> Iterator[Form]:
    if parts := TICKER.fullmatch(ticker):
        for key in {(parts[2] + parts[3][1:]).lower(), parts[2].lower()}:
            need = Need.MARK if len(key) < 3 or is_word(key) or key.isdigit() else Need.SHARES
            yield Form(company, key, Need.BUSINESS if need == Need.SHARES and len(key) > 3 else need, True, True)


def forms_of(company: Company) -> Iterator[Form]:
    yield from ticker_forms(company, company.ticker or "")
    for name in (company.name, *company.aliases):
        if name is not company.name and re.fullmatch("[A-Z]", name):
            yield from ticker_forms(company, name)
        else:
            yield from chain(full_forms(company, name), short_forms(company, name), part_forms(company, name))


def is_spelled(form: Form, words: Sequence[str], gaps: Sequence[str], uncased: bool) -> bool:
    """Whether the words are written as a name: "All state" is not Allstate, nor "best buy" Best Buy."""
    if not all(map((TICKER_GAP if form.ticker else GAP).fullmatch, gaps)):
        return False
    if form.capitals:
        return (spelled := "".join(words)) == spelled.upper() and ("&" in words or form.ticker or set(gaps) <= {"."})
    if len(words) == 1 and words[0].islower():
        return form.need <= Need.NO_PERSON and (uncased or len(form.key) > 5)
    listed = WORD.findall(" ".join(["s and of com", form.company.name, *form.company.aliases]))
    return all(not word.islower() or word in listed for word in words) or (uncased and form.need == Need.NOTHING)


def without_ties(forms: list[Form]) -> list[Form]:
    """A short form that several companies share, as "Constellation", does not say which is meant."""
    if len({form.company for form in forms if not form.ticker}) < 2:
        return forms

    def is_own(form: Form) -> bool:
        names = (form.company.name, form.company.ticker or "", *form.company.aliases)
        return form.ticker or any(form.key in name_forms(name)[0] for name in names)

    return [form if is_own(form) else replace(form, need=Need.OTHER_MENTION) for form in forms]


class Watchlist:
    def __init__(self, companies: list[Company]) -> None:
        self.companies = companies
        forms = defaultdict(list)
        for company in companies:
            for form in dict.fromkeys(forms_of(company)):
                forms[form.key].append(form)
        self.forms = list(map(without_ties, forms.values()))
        self.automaton = AhoCorasick(list(forms))

    def candidates(self, text: str) -> Iterator[tuple[Span, list[Form]]]:
        """Each run of words that spells some forms, unless it lies inside a longer one."""
        parts = SPLIT_WORDS.split(text)  # Gaps and words in turn.
        places = list(accumulate(map(len, parts)))
        folded = list(map(fold, parts[1::2]))
        word_at = {at: index for index, at in enumerate(accumulate(map(len, folded), initial=0))}
        hits = self.automaton.find_matches_as_indexes("".join(folded), overlapping=True)
        whole = [(word_at[a], -word_at[b], pattern) for pattern, a, b in hits if a in word_at and b in word_at]
        uncased, covered = text.islower(), 0
        for first, negative_end, pattern in sorted(whole):
            if (end := -negative_end) > covered:
                words, gaps = parts[2 * first + 1 : 2 * end : 2], parts[2 * first + 2 : 2 * end : 2]
                if forms := [form for form in self.forms[pattern] if is_spelled(form, words, gaps, uncased)]:
                    covered = end
                    yield (places[2 * first], places[2 * end - 1]), forms

    def find(self, text: str) -> list[Match]:
        """The companies that the text names. Once one mention is sure, the company's vaguer forms count too."""
        candidates = [(Place(text, *span), forms) for span, forms in self.candidates(text)]
        sure = [place for place, forms in candidates if min(form.need for form in forms) <= Need.NO_PERSON]
        edges = {edge for place in sure for edge in (place.start, place.end)}
        taken = {forms[0].key for place, forms in candidates if place.names_another()}
        found: dict[Company, Match] = {}
        for place, forms in candidates:
            least = min(form.need for form in forms)
            for form in forms:
                need = form.need if form.need == least else Need.MARK  # Of rival forms, the surest has the word.
                if form.company not in found and place.meets(need, form.key in taken, edges, form.marks):
                    found[form.company] = Match(form.company, aliases=list(form.company.aliases))
        for place, forms in candidates:
            for form in forms:
                match = found.get(form.company)
                if match and (place.start, place.end) not in match.spans[-1:] and counts(form, place, edges):
                    add_mention(match, form, place)
        return list(found.values())


def counts(form: Form, place: Place, edges: set[int]) -> bool:
    """Whether a form is a mention, in a text that is known to name its company."""
    if place.meets(form.need, False, edges, form.marks) or (form.ticker and place.is_bracketed()):
        return True
    if form.need == Need.MARK or place.names_another():
        return False
    return place.is_alone() or (form.need <= Need.BUSINESS and not place.follows_article())


def add_mention(match: Match, form: Form, place: Place) -> None:
    match.spans.append((place.start, place.end))
    full, short, _ = name_forms(match.company.name)
    known = form.key in full or (form.key in short and stands_alone(place.text, place.end))
    known = known or form.key in ("".join(name_words(alias)) for alias in match.aliases)
    if not known and len(match.aliases) < MAX_ALIASES:
        match.aliases.append(" ".join(place.text[place.start : place.end].split())[:MAX_NAME])
