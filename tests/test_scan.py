"""scan.py from end to end, with the shipped model."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pandas as pd
import pytest
from conftest import ROOT, read_jsonl, run_script, write_jsonl
from playwright.sync_api import sync_playwright

import scan
from predict import MODEL_FILES, sole_writer

EXAMPLES, WATCHLIST = ROOT / "examples" / "articles.jsonl", ROOT / "examples" / "watchlist.csv"
ARTICLES = read_jsonl(EXAMPLES.read_text())
NEW_YORK = ["--timezone", "America/New_York", "--close", "16"]


def run(source, output, *options, watchlist=WATCHLIST):
    arguments = [source, "--output", output, "--device", "cpu", *options, *["--watchlist", watchlist] * bool(watchlist)]
    return scan.scan(scan.parse_args(list(map(str, arguments))))


def signals(folder):
    return read_jsonl((folder / scan.SIGNALS).read_bytes())


def outputs(folder):
    return [(folder / name).read_bytes() for name in scan.OUTPUTS]


def labelled(folder):
    with closing(sqlite3.connect(folder / scan.STATE)) as db:
        return db.execute("SELECT count(*) FROM labels").fetchone()[0]


def many_articles(path, count):
    texts = (f"Norvik Steel said that profit rose {n}% in region {n * 7}." for n in range(count))
    return write_jsonl(path, [{"id": n, "date": "2025-03-03", "text": text} for n, text in enumerate(texts)])


INTERRUPTED = """
import os, sys
import predict, scan, store

number, save, saves = int(sys.argv.pop(1)), store.Store.save_labels, []

def interrupted(labels):
    yield from labels
    if len(saves) == 2:
        os.kill(os.getpid(), number)

store.Store.save_labels = lambda self, labels: (saves.append(1), save(self, interrupted(labels)))
predict.run_command(lambda: scan.scan(scan.parse_args()))
"""


def start_scan(number, source, output, *options, **settings):
    """A scan that gets the signal in the middle of saving its second batch, however busy the machine is."""
    arguments = [source, "--watchlist", WATCHLIST, "--output", output, "--device", "cpu", *options]
    return subprocess.Popen([sys.executable, "-c", INTERRUPTED, str(int(number)), *arguments], cwd=ROOT, **settings)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scan")
    result = run_script("scan.py", EXAMPLES, "--watchlist", WATCHLIST, "--output", folder, "--device", "cpu", *NEW_YORK)
    assert (result.returncode, result.stdout) == (0, b"")
    assert b"Tessaly Mining" in result.stderr
    return folder


def test_one_row_for_each_article_and_company(example):
    rows = signals(example)
    assert " ".join(f"{row['id']}:{row['ticker']}:{row['day'][-1]}" for row in rows) == (
        "n1:NVKS:3 n3:HLDA:4 n4:HVT:4 n4:QM:4 n6:EBV:4 n7:NVKS:5 n8:ORRY:5 n9:QM:6 n10:HLDA:6 "
        "n11:NVKS:6 n11:QM:6 n11:ORRY:6 n12:HLDA:7"
    )
    assert [row["copies"] for row in rows] == [["n2"]] + [[]] * 12
    assert all(row["mentioned"] for row in rows)
    assert pd.read_csv(example / scan.NOT_FOUND).company.tolist() == ["Tessaly Mining"]


def test_rows_are_what_predict_gives(example, shipped):
    rows = signals(example)
    assert [row["aspects"] for row in shipped.predict(rows)] == [row["aspects"] for row in rows]


def test_the_daily_table_sums_the_rows(example):
    cells = pd.DataFrame(
        {"company": row["company"], "day": row["day"], "aspect": aspect, **cell}
        for row in signals(example)
        for aspect, cell in row["aspects"].items()
    )
    groups = cells.groupby(["company", "day", "aspect"])
    daily = pd.read_csv(example / scan.DAILY, index_col=["company", "day", "aspect"]).sort_index()
    assert daily.articles.to_dict() == groups.size().to_dict()
    assert daily.mean_score.tolist() == pytest.approx(groups.score.mean().tolist(), abs=1e-4)
    for label in ("positive", "negative", "no signal"):
        assert daily[label.replace(" ", "_")].tolist() == groups.label.agg(lambda s, x=label: sum(s == x)).tolist()


def test_tomorrows_articles_label_only_the_new(example, tmp_path, capsys):
    run(write_jsonl(tmp_path / "a.jsonl", ARTICLES[:7]), tmp_path / "out")
    pd.DataFrame(ARTICLES[5:]).to_csv(tmp_path / "b.csv", index=False)
    capsys.readouterr()
    run(tmp_path / "b.csv", tmp_path / "out", *NEW_YORK)
    assert "New articles: 5. Passages labelled: 7." in capsys.readouterr().err
    assert outputs(tmp_path / "out") == outputs(example)


def test_the_earliest_copy_is_kept_whenever_it_arrives(tmp_path):
    for index in (1, 0):
        run(write_jsonl(tmp_path / "a.jsonl", [ARTICLES[index]]), tmp_path / "out")
    assert [(row["id"], row["copies"]) for row in signals(tmp_path / "out")] == [("n1", ["n2"])]
    run(tmp_path / "a.jsonl", tmp_path / "out", "--keep-copies")
    assert len(signals(tmp_path / "out")) == 2


def test_a_new_alias_reaches_earlier_articles(example, tmp_path, capsys):
    folder = shutil.copytree(example, tmp_path / "out")
    (watchlist := tmp_path / "w.csv").write_text(WATCHLIST.read_text().replace("TSM.B,", "TSM.B,Velquor"))
    run(write_jsonl(tmp_path / "none.jsonl", []), folder, watchlist=watchlist)
    assert "Passages labelled: 1." in capsys.readouterr().err
    assert [row["id"] for row in signals(folder) if row["company"] == "Tessaly Mining"] == ["n6"]


def test_refusals_change_nothing(example, tmp_path):
    folder = shutil.copytree(example, tmp_path / "out")
    rewritten = write_jsonl(tmp_path / "a.jsonl", [{"id": "new", "text": "Quillmart"}, ARTICLES[0] | {"text": "Other"}])
    with pytest.raises(ValueError, match='id "n1" is not the one scanned'):
        run(rewritten, folder)
    (other := tmp_path / "model").mkdir()
    for name in MODEL_FILES:
        shutil.copy(ROOT / name, other)
    (other / "thresholds.json").write_text(json.dumps(json.loads((ROOT / "thresholds.json").read_text())) + " ")
    with pytest.raises(ValueError, match="has rows from model"):
        run(EXAMPLES, folder, "--model", other)
    with pytest.raises(ValueError, match="holds articles for a watch-list"):
        run(EXAMPLES, folder, watchlist=None)
    with pytest.raises(ValueError, match="would overwrite"):
        run(folder / scan.SIGNALS, folder)
    with sole_writer(folder / scan.STATE), pytest.raises(OSError, match="another run"):
        run(EXAMPLES, folder)
    run(EXAMPLES, folder, *NEW_YORK)
    assert outputs(folder) == outputs(example)


def test_a_users_own_files_are_not_overwritten(tmp_path):
    (tmp_path / "daily.csv").write_text("mine")
    result = run_script("scan.py", EXAMPLES, "--watchlist", WATCHLIST, "--output", tmp_path)
    assert result.returncode == 2 and result.stderr.startswith(b"error: the scan would overwrite")
    assert (tmp_path / "daily.csv").read_text() == "mine"


def test_a_newer_format_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / scan.STATE)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(ValueError, match="newer FinSent"):
        run(EXAMPLES, tmp_path)


def test_rows_that_name_their_company(tmp_path, shipped, capsys):
    rows = (
        "Norvik,Norvik rose.,,a\nNorvik,Norvik rose.,,b\n,No name.,,c\nOrrery,Zephyrix fell.,Zephyrix,d\nX Co,Rain.,,e"
    )
    (tmp_path / "a.csv").write_text("Company,Text,aliases,note\n" + rows)
    assert run(tmp_path / "a.csv", tmp_path / "out", watchlist=None) == 1
    assert "line 4: 'company' is empty" in capsys.readouterr().err
    rows = signals(tmp_path / "out")
    assert [(row["note"], row["mentioned"]) for row in rows] == [("a", True), ("b", True), ("d", True), ("e", False)]
    assert [row["aspects"] for row in shipped.predict(rows)] == [row["aspects"] for row in rows]


@pytest.fixture(scope="module")
def long_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    run(many_articles(folder / "a.jsonl", 400), folder / "out")
    assert [row["id"] for row in signals(folder / "out")] == list(range(400))
    return folder / "a.jsonl", outputs(folder / "out")


def test_a_killed_scan_resumes(long_job, tmp_path, capsys):
    source, expected = long_job
    assert start_scan(signal.SIGKILL, source, tmp_path).wait() == -signal.SIGKILL
    with pytest.raises(ValueError, match="unfinished scan"):
        run(many_articles(tmp_path / "shorter.jsonl", 399), tmp_path)
    done = labelled(tmp_path)
    run(source, tmp_path)
    assert 0 < done < 400 and f"Passages labelled: {400 - done}." in capsys.readouterr().err
    assert outputs(tmp_path) == expected


CLUSTER = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture
def cluster(tmp_path):
    """The process, address and environment of a Ray cluster on loopback."""
    from huggingface_hub.constants import HF_HOME

    # Without this file in its home, Ray's head asks the clouds' metadata addresses where it is, even with reports off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token"}
    loopback["RAY_USAGE_STATS_REPORT_URL"] = ""  # Or the head sends one report, to say that reports are off.
    env = os.environ | loopback | {"HOME": str(tmp_path), "HF_HOME": HF_HOME, "HF_HUB_OFFLINE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], env=env, text=True, **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield head, address, env


def test_ray_gives_the_same_rows_though_a_worker_dies(long_job, cluster, tmp_path):
    import psutil

    (source, expected), (head, address, env) = long_job, cluster
    process = start_scan(signal.SIGSTOP, source, tmp_path / "out", "--ray", address, env=env)
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
    try:
        children = psutil.Process(head.pid).children(recursive=True)
        workers = [child for child in children if "Worker" in "".join(child.cmdline()[:1])]
        assert len(workers) == 2 and 0 < labelled(tmp_path / "out") < 400
        workers[0].kill()
        process.send_signal(signal.SIGCONT)
        assert process.wait(300) == 0
    finally:
        process.kill()
    assert outputs(tmp_path / "out") == expected


@pytest.fixture(scope="module")
def page():
    if not shutil.which("chromium"):
        pytest.skip("the report's tests need chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(offline=True)
        browser.close()


def test_the_report_in_chromium(example, page):
    rows = signals(example)
    page.goto((example / scan.REPORT).as_uri())
    assert "12 articles gave 13 rows on 6 companies" in page.inner_text("#summary")
    assert page.locator("#missing li").all_inner_texts() == ["Tessaly Mining"]
    cells = [(row, cell) for row in rows if row["ticker"] == "HLDA" for cell in row["aspects"].values()]
    good, bad = (sum(cell["label"] == label for _, cell in cells) for label in ("positive", "negative"))
    assert good + bad
    page.click("#heat a:has-text('Halden Air')")
    section = page.locator("article:target")
    assert f"tone {(good - bad) / (good + bad + 2):+.2f}" in section.locator("h3").inner_text()
    heights = "bars => bars.reduce((sum, bar) => sum + bar.height.baseVal.value, 0)"
    assert [section.locator(f"rect.{kind}").evaluate_all(heights) for kind in ("good", "bad")] == [good, bad]
    shown = {
        (quote.locator("p").text_content(), quote.locator("a").get_attribute("href"))
        for quote in section.locator("blockquote").all()
    }
    assert shown == {(row["text"][slice(*cell["evidence"])], row["url"]) for row, cell in cells if cell["evidence"]}
    for name, sign in (("best", 1), ("worst", -1)):
        tones = [sign * float(text.split()[0]) for text in page.locator(f"#{name} td:last-child").all_inner_texts()]
        assert tones == sorted(tones, reverse=True) and tones[-1] > 0
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_users_text_stays_text(tmp_path, page):
    markup = '"><img src=x onerror="document.title=1"></svg><script>document.title=1</script>{{ 7 * 7 }}'
    text = f"Norvik reported a record profit, up 31%, {markup} and raised its forecast."
    urls = ["javascript:document.title=1", " JaVaScRiPt:1", "data:text/html,x", f"https://news.example/{markup}"]
    rows = [{"company": "=Norvik", "text": text, "title": markup, "url": url, "date": "2025-03-03"} for url in urls]
    rows.append({"company": markup, "aliases": ["Norvik"], "text": text + "\ud800", "id": markup, "ticker": markup})
    run(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out", watchlist=None)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "out" / scan.REPORT).as_uri())
    assert page.title() == "FinSent news scan" and requests == [page.url]
    assert page.locator("img, script, [onerror]").count() == 0
    assert markup in page.locator("h3 bdi").all_inner_texts()
    assert {link.get_attribute("href") for link in page.locator("cite a").all()} == {urls[-1]}
    assert set(pd.read_csv(tmp_path / "out" / scan.DAILY).company) == {"'=Norvik"}


def test_the_benchmarks(tmp_path):
    labels = [
        {"id": "n4", "named": ["HVT"], "by_other_name": []},
        {"id": "n5", "named": ["HVT"], "by_other_name": ["QM"]},
    ]
    inputs = [EXAMPLES, "--watchlist", WATCHLIST]
    result = run_script("scan_bench.py", "matching", *inputs, "--labels", write_jsonl(tmp_path / "l.jsonl", labels))
    assert [line.split()[-1] for line in result.stdout.decode().splitlines()] == ["(1/2)", "(1/2)", "(1/3)"]
    header, _, row = run_script("scan_bench.py", "speed", *inputs, "--sizes", 5).stdout.decode().splitlines()
    assert "match (s) | de-duplicate (s) | model (s)" in header and row.startswith("| 5 |")
