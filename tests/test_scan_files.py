"""Tables, dates and articles, as people save them."""

import csv
import gzip
import io
import json
from datetime import UTC, date, datetime, time, timedelta, timezone
from zoneinfo import ZoneInfo

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from articles import FIELDS, content_key, read_articles
from daily import as_csv
from dates import Calendar, iso_date
from predict import MAX_TEXT, RowError
from watchlist import Company, read_watchlist

COLUMNS = {name: name for name in FIELDS}
ARTICLES = [
    {"id": "1", "title": "Café", "date": "2024-03-04", "url": None, "text": 'Norvik said "yes", and;\nthen left.'},
    {"id": "2", "title": None, "date": "2024-03-15T14:30:00", "url": "https://a.example/2", "text": "NA"},
]
BODY = '1;Café;{};;"Norvik\xa0said ""yes"", and;\r\nthen left."\r\n2;;{};https://a.example/2;NA\r\n'


def read(path, data=None, order=None, **columns):
    if data is not None:
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return [line.error or line.value for line in read_articles(path, COLUMNS | columns, order, None)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.csv", "A.CSV", "a.csv.gz", "a.tsv", "a.parquet"])
def test_every_format_gives_the_same_articles(tmp_path, name):
    frame, path = pd.DataFrame(ARTICLES), tmp_path / name
    if "json" in name:
        frame.to_json(path, orient="records", lines=True)
    elif "parquet" in name:
        frame.assign(date=pd.to_datetime(frame.date, format="ISO8601")).to_parquet(path)
    else:
        frame.to_csv(path, sep="\t" if "tsv" in name else ",", index=False)
    assert read(path) == ARTICLES


@pytest.mark.parametrize(
    "dates",
    [
        ("04/03/2024", "15/03/2024 14:30"),
        ("3/4/24", "3/15/24 2:30 PM"),
        ("04.03.2024", "15.03.2024 14:30:00"),
        ("4-Mar-24", "March 15, 2024 2:30pm"),
        ("2024-03-04 00:00:00", "2024/03/15 14:30"),
    ],
)
def test_a_spreadsheets_export(tmp_path, dates):
    top = "\ufeffsep=;\r\nText;;;;\r\n;;;;\r\n ID ;TITLE;Date;Url;Text;\r\n"
    assert read(tmp_path / "a.csv", top + BODY.format(*dates) + ";;;;\r\n\r\n") == ARTICLES


def test_named_columns_and_extra_ones(tmp_path):
    data = "Story Body,Published,text,source\nNorvik rose.,2024-03-04,other,wire\n"
    [article] = read(tmp_path / "a.csv", data, text="story_body", date="published")
    assert (article["text"], article["date"]) == ("Norvik rose.", "2024-03-04")
    assert (article["input_text"], article["source"]) == ("other", "wire")
    with pytest.raises(ValueError, match="no column 'when' .* --date-column"):
        read(tmp_path / "a.csv", date="when")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "text\ncafé\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.csv", "text\nyes\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", 'id,text\n1,"open\n2,swallowed\n', "line 2 has a stray quotation mark"),
        ("a.csv", "id,body\n1,x\n", "no column is named 'text'"),
        ("a.csv", "text,Text\nx,y\n", "two columns"),
        ("a.csv", "text,date\nx,01/02/2024\n", "line 2: .*--date-order"),
        ("a.csv", "text,date\nx,13/02/2024\nx,02/13/2024\nx,01/02/2024\n", "line 4: .*--date-order"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "x"}\n' * 99)[:-12], "not a whole gzip file"),
        ("a.parquet", "text\nx\n", "a.parquet: .*Parquet"),
        ("a.xlsx", "PK", "must end in"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, data, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name, data)


def test_a_bad_row_does_not_stop_the_rest(tmp_path):
    rows = [{"text": "x", "date": "soon"}, [1], {"id": 1, "text": " "}, {"text": "x" * MAX_TEXT}, {"text": "fine"}]
    *errors, good = read(tmp_path / "a.jsonl", "{\n" + "\n".join(map(json.dumps, rows)))
    for error, cause in zip(errors, ["not JSON", "'soon'", "not an object", "empty", "limit"], strict=True):
        assert cause in error
    assert good["text"] == "fine"
    assert "more cells" in read(tmp_path / "a.csv", "id,text\n1,up, then down\n")[0]


def test_an_id_is_the_same_as_a_number_or_a_string(tmp_path):
    articles = read(tmp_path / "a.jsonl", "".join(f'{{"id": {n}, "text": "x"}}\n' for n in ("7", "7.0", '"7"')))
    assert len(set(map(content_key, articles))) == 1


@pytest.mark.parametrize(
    ("value", "iso"),
    [
        ("Mon, 04 Mar 2024 15:00:00 EST", "2024-03-04T15:00:00-05:00"),
        ("4 Mar 2024 15:00 GMT+2", "2024-03-04T15:00:00+02:00"),
        ("July 4, 2024 3:00 PM ET", "2024-07-04T15:00:00-04:00"),
        ("2024-03-04T15:00Z", "2024-03-04T15:00:00+00:00"),
        (1709564400, "2024-03-04T15:00:00+00:00"),
        (1709510400000, "2024-03-04"),
        (20240304, "2024-03-04"),
        ("3/3/2024", "2024-03-03"),
    ],
)
def test_date_spellings(value, iso):
    assert iso_date(value) == iso


@pytest.mark.parametrize("value", ["March 2024", "4 March", "14:30", "45355", "2024-02-30", "4 Mar 2024 15:00 IST"])
def test_a_date_is_never_guessed(value):
    with pytest.raises(RowError):
        iso_date(value)


@pytest.mark.parametrize(
    ("iso", "day"),
    [
        ("2024-03-08T20:59:59+00:00", "2024-03-08"),
        ("2024-03-08T21:00:00+00:00", "2024-03-09"),
        ("2024-03-11T20:00:00+00:00", "2024-03-12"),  # Summer time has begun.
        ("2024-03-11T15:59:00", "2024-03-11"),
        ("2024-03-11", "2024-03-12"),  # It may have come after the close.
    ],
)
def test_the_close(iso, day):
    assert Calendar(ZoneInfo("America/New_York"), time(16)).day(iso) == day


@given(
    st.datetimes(datetime(1990, 1, 1), datetime(2040, 1, 1)),
    st.integers(-12, 14),
    st.sampled_from(["UTC", "America/New_York", "Asia/Kolkata", "Australia/Sydney"]),
    st.integers(4, 23),
)
def test_news_counts_for_the_first_close_after_it(moment, offset, name, hour):
    moment, zone = moment.replace(tzinfo=timezone(timedelta(hours=offset))), ZoneInfo(name)
    day = date.fromisoformat(Calendar(zone, time(hour)).day(iso_date(moment)))
    closes = [datetime.combine(day - timedelta(back), time(hour), zone).astimezone(UTC) for back in (1, 0)]
    assert closes[0] <= moment < closes[1]


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\0\r\xa0\u202f"), min_size=1), min_size=1, max_size=4
    )
)
def test_csv_text_comes_back_whole(tmp_path_factory, texts):
    texts = [f"x{text}x" for text in texts]
    data = io.StringIO()
    csv.writer(data, delimiter=";").writerows([("id", "text"), *enumerate(texts)])
    assert [row["text"] for row in read(tmp_path_factory.getbasetemp() / "a.csv", data.getvalue())] == texts


def test_watchlists(tmp_path):
    def companies(data):
        (path := tmp_path / "w.csv").write_text(data)
        return read_watchlist(path, {name: name for name in ("company", "ticker", "aliases")})

    assert companies("Company\nNike, Inc.\n\nNA\n") == [Company("Nike, Inc."), Company("NA")]
    assert companies('company,ticker,aliases\nAlphabet, goog,"Google, Inc., YouTube|Waymo"\nAlphabet,GOOGL\n') == [
        Company("Alphabet", "GOOG", ("Google, Inc.", "YouTube", "Waymo", "GOOGL"))
    ]
    assert companies("company,aliases\nMeta,\"['Facebook', 'WhatsApp']\"\n")[0].aliases == ("Facebook", "WhatsApp")
    for data, message in [("company,ticker\n,NKE\n", "line 2: 'company' is empty"), ("company\n", "no company")]:
        with pytest.raises(ValueError, match=message):
            companies(data)


def test_no_cell_is_a_formula():
    data = as_csv(["a", "b"], [["=1+1", -0.5], [" @x", 1], ["x;=1", 2], ["+Plus", 3]])
    assert pd.read_csv(io.BytesIO(data)).values.tolist() == [["'=1+1", -0.5], ["' @x", 1], ["x;=1", 2], ["'+Plus", 3]]
