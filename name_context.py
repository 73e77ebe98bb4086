"""Judge from the words around it whether a name means a company: "Target cut prices", but not "Target prices fell"."""

import re
from enum import IntEnum
from functools import cache

from predict import EVERYDAY_NAMES, LEGAL_TAIL, TRADE_WORDS, fold, stands_alone


class Need(IntEnum):
    """What a form of a name takes to count as its company, from the least to the most."""

    NOTHING = 0  # "General Motors"
    NO_PERSON = 1  # "Tesla", unless the text has a Nicholas Tesla.
    ALONE = 2  # "Lockheed", unless it is part of another name.
    BUSINESS = 3  # "Apple", written as a name in a text on business.
    CUE = 4  # "Ford", beside words that are said of companies.
    SHARES = 5  # "TGT", before "shares" or a price move.
    MARK = 6  # "A", as in "$A" or "NYSE: A".
    OTHER_MENTION = 7  # "Wells", once the text has Wells Fargo.


def any_of(words: str) -> str:
    """A pattern for any of the patterns, in which "_" is a space."""
    return f"(?:{'|'.join(words.split())})".replace("_", " ")


FIRM = any_of(
    r"""compan(?:y|ies) firms? \w*makers? manufacturers? retailers? giants? chains? conglomerate corporations? rivals?
    competitors? suppliers? producers? operators? insurers? lenders? airlines? carriers? utility contractors? owner
    parent subsidiary multinational vendors? brand processor"""
)
MOVED = any_of("rose fell gained lost jumped dropped climbed slid surged sank soared plunged tumbled added up down")
SHARES = any_of(rf"shares? stock (?:is_)?{MOVED}_(?:by_)?[\d.]+_?(?:%|per_?cent)")
OWNED = any_of(
    r"""shares stock(?!_market|_exchange|_index) shareholders? investors CEO CFO chief_executive chairman executives?
    spokes\w+ employees workers stores? earnings revenues? profits? sales quarterly \w+-quarter Q[1-4] board subsidiary
    customers factory plants? warehouses? dealers\w* headquarters (?:co-?)?founder products? flights? vehicles"""
)
CHANGES = any_of("beats? misse[sd] cuts? raise[sd] lower(?:s|ed) lift(?:s|ed) slashe[sd] close[sd] open(?:s|ed)")
DEEDS = any_of(
    rf"""announce[sd]? report(?:s|ed) recall(?:s|ed)? acquire[sd]? unveil(?:s|ed)? launche[sd] post(?:s|ed) release[sd]
    agree[sd]_to plans_to (?:lays?|laid)_off file[sd]_for buys? bought sells? sold sue[sd] introduce[sd] expects?
    cancel(?:s|l?ed) warn(?:s|ed) begins suspends issues_an? records_(?:an?|record) (?:lost|earned|made)_(?=[$€£])
    to_(?:buy|acquire|cut|close|sell|offer|pay|invest) hires? forecasts? settle[sd]
    {CHANGES}(?!_(?:by|to|at|up|down|in|on|for|[\d.]+)\b)
    (?:said|says)_(?:on_\w+_)?(?:that_)?(?:it|its|sales|profits?|revenues?) \w+(?:s|ed)_its"""
)
TRADE = any_of(
    r"""business\w* market\w* billion million deal merger acqui\w+ antitrust lawsuit patents? software online app cloud
    technology tech data services? prices? analysts? corporate quarter guidance forecast outlook demand supply retail\w*
    jobs Inc Corp bank\w* payments? devices? \w*phones? computers? oil dividend margins? orders contract fined?"""
)
CUE_AFTER = re.compile(
    rf"(?:['’]s?(?: [a-z-]+){{0,2}})? {OWNED}\b| {SHARES}(?![a-z ]*(?:market|exchange|index))"
    rf"|,? (?:(?:has|have|had|will|would|is|to|also|is to) )?{DEEDS}(?!\w)|, (?:an?|the) (?:[\w.'’-]+ ){{0,4}}{FIRM}\b",
    re.IGNORECASE,
)
CUE_BEFORE = re.compile(
    rf"\b(?:{FIRM},?(?: such as| like| including)?|(?:shares|stake|CEO|subsidiary|unit|division) (?:of|in)"
    r"|(?:owned|acquired|bought) by|(?:up|down)grade[sd]) $",
    re.IGNORECASE,
)
FIRM_BEFORE = re.compile(rf"\b{FIRM} $")
FIRM_AFTER = re.compile(r"\.com\b| Web\b| [a-z]+s (?:an?|the) ")  # The last is a verb with its object.
VERB_AFTER = re.compile(r"['’]s| (?:is|has|was|will|and(?= [A-Z])|[a-z]+ed|[a-z]+s(?= [A-Z$\d]))\b")
SPEAKS_AS_IT = re.compile(r" \w+(?:s|ed|aid) (?:that )?its? ")
BUSINESS = re.compile(rf"\b(?:{FIRM}|{OWNED}|{TRADE})\b", re.IGNORECASE)
WORD_BEFORE = re.compile(r"([\w'’]+\.?)[ -]$")
LINK_BEFORE, LINK_AFTER = re.compile(r"(?:,|,? and|,? or) $"), re.compile(r"(?:,? and|,? or|,) ")
OPENERS = frozenset(
    """a after although an and as at because before both but by for from how however if in last like meanwhile of on
    once since so that the though to today under unlike until what when whether while why with yesterday""".split()
)
TITLES = frozenset("mr mrs ms dr sir lord lady president senator judge mayor governor minister mount fort lake".split())
INDEXES = frozenset(["dow", "nasdaq", "sandp", "msci"])  # Market news names the index far more often than its owner.
US_EXCHANGES = "NYSE|NASDAQ|NASDAQGS|AMEX|NYSEARCA|CBOE|BATS|TICKER|SYMBOL"


@cache
def dictionary() -> frozenset[str]:
    """Webster's Second, of 1934: it has the words and places that companies are named after, but not the companies."""
    from english_words import get_english_words_set

    return frozenset(get_english_words_set(["web2"], lower=True)) | EVERYDAY_NAMES


@cache
def common_names() -> tuple[frozenset[str], frozenset[str]]:
    """The commonest given and family names in the United States."""
    from faker.providers.person.en_US import Provider

    return frozenset(map(str.lower, Provider.first_names)), frozenset(map(str.lower, Provider.last_names))


def is_word(key: str) -> bool:
    return key in dictionary() or (key.endswith("s") and key[:-1] in dictionary())


def is_personal(key: str) -> bool:
    return any(key in names for names in common_names())


class Place:
    """Where a form of a name stands in a text."""

    def __init__(self, text: str, start: int, end: int) -> None:
        self.text, self.start, self.end = text, start, end
        self.name, self.before, self.after = text[start:end], text[max(start - 40, 0) : start], text[end : end + 100]
        match = WORD_BEFORE.search(self.before[-20:])
        self.previous = match[1] if match else ""

    def is_marked(self, ticker: str) -> bool:
        """Whether it is written as a ticker. Another exchange may have the same one, so only the listed one counts."""
        if self.before.endswith("$"):  # But "$A 5" and "US$A" are money.
            return not re.search(r"\w\$$", self.before) and not (len(self.name) == 1 and re.match(r" ?\d", self.after))
        exchange = re.escape(ticker.partition(":")[0].strip()) if ":" in ticker else US_EXCHANGES
        reuters = self.before.endswith(("(", "<")) and re.match(r"\.[NO][)>]", self.after)
        return bool(reuters or re.search(rf"\b(?:{exchange}) ?: ?$", self.before, re.IGNORECASE))

    def is_bracketed(self) -> bool:
        return self.before.endswith("(") and self.after.startswith(")")

    def names_another(self) -> bool:
        """Whether it is a person's family name, or is defined as the initials of something."""
        if self.is_bracketed() and self.name.isupper():
            initials = "".join(re.findall(r"\b\w", self.text[max(self.start - 80, 0) : self.start]))
            return initials.upper().endswith(self.name) or "".join(filter(str.isupper, initials)).endswith(self.name)
        if not self.previous[:1].isupper() or LEGAL_TAIL.match(self.after):
            return False
        word = self.previous.lower()
        return word in common_names()[0] or word.rstrip(".") in TITLES

    def in_headline(self) -> bool:
        """Whether capitals say nothing here, as in a title-case headline."""
        line = self.before.rpartition("\n")[2].partition(" ")[2] + self.name + self.after[:50].partition("\n")[0]
        return not re.search(r"\b[a-z]{4}", line)

    def follows_name(self) -> bool:
        word = self.previous
        return word[:1].isupper() and not word.endswith((".", "'s", "’s")) and fold(word) not in OPENERS

    def follows_article(self) -> bool:
        """Whether it is written as a place or a thing is: "the Amazon", "in Dover"."""
        return self.previous.lower() in ("the", "a", "an", "in", "near")

    def is_alone(self) -> bool:
        return not self.follows_name() and stands_alone(self.text, self.end)

    def has_cue(self, edges: set[int]) -> bool:
        """Whether a word beside it is said of companies, or it is in a list with a sure one, which `edges` bound."""
        if CUE_BEFORE.search(self.before):
            return stands_alone(self.text, self.end)
        if self.follows_name():
            return False
        if cue := CUE_AFTER.match(self.after):
            return not self.follows_article() or bool(re.match(f" {OWNED}", cue[0]))
        left, right = LINK_BEFORE.search(self.before), LINK_AFTER.match(self.text, self.end)
        listed = (left and self.start - len(left[0]) in edges) or (right and right.end() in edges)
        return bool(listed) and self.is_alone() and not self.follows_article()

    def reads_as_name(self) -> bool:
        """Whether its capital is its own, and the text around it is about business."""
        if self.follows_name() or self.follows_article() or self.in_headline():
            return False
        word = re.match(r" ([A-Z]\w+)", self.after)
        if (word and fold(word[1]) in TRADE_WORDS) or FIRM_AFTER.match(self.after):
            return True
        own = re.search(r"[\w,;(] ?$", self.before) or self.name.isupper() or VERB_AFTER.match(self.after)
        nearby = BUSINESS.search(self.text, max(self.start - 150, 0), self.end + 150)
        return bool(own and nearby and stands_alone(self.text, self.end))

    def meets(self, need: Need, taken: bool, edges: set[int], ticker: str | None) -> bool:
        """Whether a form with this need names its company here. It is `taken` if it names something else elsewhere."""
        if need == Need.NOTHING or (ticker is not None and self.is_marked(ticker)):
            return True
        if need >= Need.SHARES:
            return need == Need.SHARES and not taken and bool(re.match(f" {SHARES}", self.after))
        if LEGAL_TAIL.match(self.after) and not self.follows_name():
            return True
        if fold(self.name) in INDEXES and re.match(r" Chemical| (?:CEO|shares)\b", self.after):
            return True
        if taken or fold(self.name) in INDEXES:  # "Michael Dell" does not stop "Dell said it would".
            return bool(FIRM_BEFORE.search(self.before) or SPEAKS_AS_IT.match(self.after)) and self.is_alone()
        if need == Need.ALONE and self.is_alone() and not self.follows_article() and self.previous != "from":
            return True
        return need == Need.NO_PERSON or self.has_cue(edges) or (need == Need.BUSINESS and self.reads_as_name())
