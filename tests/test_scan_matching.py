"""Finding companies, cutting passages and dropping copies."""

from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from articles import passages
from dedupe import originals
from predict import find_mentions
from watchlist import Company, Watchlist

LISTED = """
Target Corporation|TGT; Agilent Technologies|A; Lilly (Eli)|LLY; Alphabet Inc. (Class C)|GOOG; Apple Inc.|AAPL;
Ford Motor Company|F; Allstate|ALL; Best Buy|BBY; Walt Disney Company (The)|DIS; ExxonMobil|XOM; Amazon|AMZN;
Walmart|WMT; Estée Lauder Companies (The)|EL; GE Aerospace|GE; GE Vernova|GEV; Dow Inc.|DOW;
Johnson & Johnson|JNJ; Aon plc|AON; Berkshire Hathaway|BRK.B; Las Vegas Sands|LVS; News Corp (Class B)|NWS;
Advanced Micro Devices|AMD; Gartner|IT; Constellation Energy|CEG; Constellation Brands|STZ; McDonald's|MCD;
AT&T|T; BOEING CO|BA; Vodafone Group|LSE:VOD"""
WATCHLIST = Watchlist(
    [Company(*entry.strip().split("|")) for entry in LISTED.split(";")]
    + [Company("Meta Platforms", "META", ("Facebook",))]
)
CASES = {
    "Target cut its forecast.": "TGT",
    "Shares of Target fell.": "TGT",
    "Target Cuts Outlook As Shoppers Pull Back": "TGT",
    "The firm missed a sales target. Target prices were cut.": "",
    "Analysts Raise Price Target On Walmart": "WMT",
    "A cut is due. Plan A failed. It cost $A 5 million.": "",
    "The stock (NYSE: A) rose.": "A",
    "$ALL and $BRK.B rallied.": "ALL BRK.B",
    "ALL of IT is on hold.": "",
    "Aristocrat (ASX: ALL) rose, as did a carrier (LSE: VOD).": "LSE:VOD",
    "AAPL rose 3% today.": "AAPL",
    "Eli Lilly won approval.": "LLY",
    "Lilly said its drug worked.": "LLY",
    "Alphabet reported record revenue.": "GOOG",
    "The alphabet has 26 letters.": "",
    "Apple growers had a poor year.": "",
    "Regulators opened an antitrust case against Apple.": "AAPL",
    "Companies logged the Amazon rainforest.": "",
    "Ford recalls 100,000 trucks.": "F",
    "Gerald Ford spoke. Ford announced a pardon.": "",
    "All state banks made the best buy of the year.": "",
    "Disney and Exxon rose.": "DIS XOM",
    "Wal-Mart, Estee Lauder and McDonalds rose.": "WMT EL MCD",
    "GE Vernova won an order.": "GEV",
    "The Dow fell 2% and the Dow Jones closed lower.": "",
    "J&J settles a suit with AT&T.": "JNJ T",
    "Option A on the table.": "",
    "Companies met in Las Vegas.": "",
    "News Corporation's bid failed.": "NWS",
    "AMD shares rose.": "AMD",
    "Acid mine drainage (AMD) is common. AMD workers test for it.": "",
    "Constellation announced a deal.": "",
    "Boeing halted output.": "BA",
    "Facebook was fined.": "META",
}


@pytest.mark.parametrize(("text", "tickers"), CASES.items())
def test_matching(text, tickers):
    assert sorted(match.company.ticker for match in WATCHLIST.find(text)) == sorted(tickers.split())


FILLER = ["The weather was mild.", "Nothing else happened that day in the town or on the roads around it.", "😀 İß\n\n"]


@given(st.lists(st.sampled_from([*CASES, *FILLER * 8]), min_size=1, max_size=40))
def test_the_model_finds_the_company_in_every_passage(sentences):
    text = " ".join(sentences)
    for row in passages({"title": None, "text": text}, WATCHLIST):
        assert find_mentions(row["text"], row["company"], row["aliases"])
        assert all(part in text for part in row["text"].split("\n\n"))


@given(st.text(), st.text())
def test_spans_are_right_in_any_text(before, after):
    text = f"{before}\n\nEli Lilly won.\n\n{after}"
    [match] = [match for match in WATCHLIST.find(text) if match.company.ticker == "LLY"]
    assert (len(before) + 2, len(before) + 11) in match.spans


def test_a_passage_is_the_mention_and_what_follows():
    filler = "The weather was mild. " * 30
    text = f"{filler}Walmart opened a store. It is large. It is busy. {filler}Walmart hired."
    [row] = passages({"title": "Retail news", "text": text}, WATCHLIST)
    assert row["text"] == "Walmart opened a store. It is large. It is busy.\n\nWalmart hired."


STORY = (
    "Norvik said on Monday that quarterly profit rose 31% to $412 million, as orders from carmakers in Europe and Asia "
    "climbed. The company, which runs mills in Ohio and Ontario, will give a new forecast at its meeting in the spring."
)
NOON = datetime(2024, 3, 4, 12)


@pytest.mark.parametrize(
    ("text", "days", "is_copy"),
    [
        (STORY.upper(), 0, True),
        ("OSLO, March 4 (Wire) - " + STORY.replace("%", " percent") + " Reporting by A. Writer.", 1, True),
        (STORY.replace("The company", "The steelmaker"), 0, True),
        (STORY.partition(" The company")[0], 0, True),
        (STORY.replace("rose", "fell"), 0, False),
        (STORY.replace("31%", "13%"), 0, False),
        (STORY.replace("will give", "will not give"), 0, False),
        (STORY.replace("Ohio", "Texas"), 0, False),
        (STORY, 30, False),
        ("Norvik said on Monday that a fire had closed its mill.", 0, False),
    ],
)
def test_copies(text, days, is_copy):
    assert list(originals([(STORY, NOON), (text, NOON + timedelta(days))])) == [0, 0 if is_copy else 1]


@given(st.lists(st.lists(st.sampled_from(["a", "b", "rose", "fell", "1", "2"]), max_size=8).map(" ".join), max_size=8))
def test_an_original_is_earlier_and_is_kept(texts):
    found = list(originals([(text, None) for text in texts]))
    assert all(original <= index and found[original] == original for index, original in enumerate(found))
    assert len(set(found)) <= len(set(texts))
