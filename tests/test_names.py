import pytest
from hypothesis import given
from hypothesis import strategies as st

from predict import find_mentions

FOUND = [
    ("Norvik Holdings ASA", [], "Norvik's profit rose.", ["Norvik"]),
    ("NORVIK", [], "Norvik shut a mill.", ["Norvik"]),
    ("norvik", [], "NORVIK SHUTS MILL", ["NORVIK"]),
    ("Norvik", [], "Shares of norvik fell.", ["norvik"]),
    ("Nestle S.A.", [], "Nestlé and Nestle\u0301 agree.", ["Nestlé", "Nestle\u0301"]),
    ("Ørsted A/S", [], "Orsted won.", ["Orsted"]),
    ("Walmart", [], "Wal-Mart grew.", ["Wal-Mart"]),
    ("J.P. Morgan", [], "JPMorgan grew.", ["JPMorgan"]),
    ("Procter and Gamble Co.", [], "Procter & Gamble rose. P&G said so.", ["Procter & Gamble", "P&G"]),
    ("Norvik", [], "Norvik Inc. said so.", ["Norvik Inc."]),
    ("Lilly (Eli)", [], "Eli Lilly rose, Lilly said.", ["Eli Lilly", "Lilly"]),
    ("Alphabet Inc. (Class C)", ["Google", "GOOGL"], "Alphabet's Google (GOOGL)", ["Alphabet", "Google", "GOOGL"]),
    ("General Motors", [], "General Motors fell. GM blamed General Smith.", ["General Motors", "GM"]),
    ("Goldman Sachs Group", [], "Goldman beat forecasts.", ["Goldman"]),
    ("Norvik Shipping", [], "Norvik Cuts Its Forecast", ["Norvik"]),
    ("Chevron", [], "Chevron (NYSE: CVX) rose. CVX is cheap.", ["Chevron", "CVX", "CVX"]),
    ("Target", [], "Target missed its sales target.", ["Target"]),
    ("Agilent", ["A"], "A buyer likes $A today.", ["A"]),
    ("Woodside", [], "A fire hit Woodsides plant.", ["Woodsides"]),
    ("Газпром", [], "Gazprom cut supply.", ["Gazprom"]),
    ("The Walt Disney Company", [], "Disney's profit rose.", ["Disney"]),
    ("Banco Santander SA", [], "Santander rose.", ["Santander"]),
    ("AB Volvo", [], "Volvo rose.", ["Volvo"]),
    ("Apple Inc. Common Stock (AAPL)", [], "Apple rose. AAPL is cheap.", ["Apple", "AAPL"]),
    ("News Corporation", [], "News Corp had good news.", ["News Corp"]),
    ("ExxonMobil", [], "Exxon rose.", ["Exxon"]),
    ("General Motors", [], "GM recalls trucks.", ["GM"]),
    ("Domino's Pizza", [], "Domino's rose.", ["Domino's"]),
    ("AT&T Inc.", [], "AT&amp;T fell.", ["AT&amp;T"]),
    ("Ford Motor Co", [], "Ford Beats Estimates. The maker of trucks grew.", ["Ford"]),
    ("Uber Technologies", [], "Uber Eats revenue jumped.", ["Uber"]),
    ("Inter Group", ["IKEA", "GOOGL"], "Ikea and $googl rose.", ["Ikea", "googl"]),
    ("Under Armour", [], "Under the tariffs, Halden lost money.", []),
    ("Morgan Stanley", [], "JP Morgan reported a loss.", []),
    ("Johnson Controls", [], "Johnson & Johnson reported a loss.", []),
    ("Las Vegas Sands", [], "Las Vegas casinos suffered.", []),
    ("Intel", [], "Sales fell in Tel Aviv.", []),
    ("Nokia", [], "No, Kia fell.", []),
    ("3M", [], "Halden raised $3M.", []),
    ("Target Corp", [], "Analysts Raise Price Target on Halden", []),
    ("ServiceNow", ["NOW"], "HALDEN NOW EXPECTS A LOSS", []),
    ("Target", [], "Halden missed its sales target.", []),
    ("Allstate", ["ALL"], "All sales fell.", []),
    ("Tata Motors", [], "Tata Steel reported a loss.", []),
    ("American Airlines", [], "American workers went on strike.", []),
    ("Home Depot", [], "Home sales fell.", []),
    ("Ford", [], "Oxford cannot afford it.", []),
    ("???", [""], "Norvik rose???", []),
]


@pytest.mark.parametrize(("company", "aliases", "text", "expected"), FOUND)
def test_mentions(company, aliases, text, expected):
    assert [text[start:end] for start, end in find_mentions(text, company, aliases)] == expected


@given(st.text(max_size=80), st.text(max_size=20), st.lists(st.text(max_size=6), max_size=2))
def test_mentions_are_ordered_spans_of_the_text(text, company, aliases):
    ends = [end for span in find_mentions(f"{text} {company}", company, aliases) for end in span]
    assert ends == sorted(ends)
    assert all(0 <= end <= len(text) + 1 + len(company) for end in ends)


@given(st.from_regex(r"[A-Z][a-zé]{1,8}([ &.,'-]{1,3}[A-Z][a-z]{1,8}){0,3}", fullmatch=True))
def test_a_name_as_given_is_always_found(name):
    assert any(a <= 6 and b >= 6 + len(name) for a, b in find_mentions(f"Today {name} rose.", name))
