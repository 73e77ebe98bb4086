import json
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import ROOT, read_jsonl, run_script, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

import label
from dataset import parse_example, read_examples
from endpoint import read_answer
from predict import RowError, Task, sole_writer, split_sentences
from teacher import parse_labels, parse_reason, parse_scores

TASK = Task.load(label.ASPECTS)
FIRST = TASK.aspects[0]
QUIET = dict.fromkeys(TASK.aspects, "no signal")
SECRET = "sk-test-0123456789abcdef"


def completion(content, finish_reason="stop", **message):
    content = json.dumps(content) if isinstance(content, dict) else content
    return {"choices": [{"finish_reason": finish_reason, "message": {"content": content, **message}}]}


def kind(request):
    last = request["messages"][0]["content"].splitlines()[-1]
    return {"Lab": "labels", "Say": "why_not" if "tempting" in last else "why"}.get(last[:3], "scores")


def shown(request):
    return json.loads(request["messages"][1]["content"])


def sensible(request):
    if kind(request) == "scores":
        return completion({"why": 5, "why_not": 4})
    if kind(request) != "labels":
        return completion({"reason": f"The {kind(request)} reason."})
    if isinstance(text := shown(request)["text"], str):
        return completion({"sustainability": {"label": "sustainable"}})
    number = next(int(number) for number, sentence in text.items() if "rose" in sentence)
    return completion(QUIET | {FIRST: {"label": "positive", "sentence": number}})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.headers.append(str(self.headers))
        reply = self.server.fault(request) or sensible(request)
        status, body, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        yield from serve(mock)


@pytest.fixture
def other():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        yield from serve(mock)


def serve(mock):
    mock.requests, mock.headers, mock.fault = [], [], lambda request: None
    mock.url = f"http://127.0.0.1:{mock.server_port}/v1"
    threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
    yield mock
    mock.shutdown()


def rows(count):
    return [{"id": at, "company": "Norvik", "text": f"Café {at} opened. Norvik's profit rose."} for at in range(count)]


class Job:
    def __init__(self, folder, server):
        self.input, self.output = write_jsonl(folder / "raw.jsonl", rows(3)), folder / "train.jsonl"
        self.errors = folder / "train.errors.jsonl"
        self.args = [self.input, "--output", self.output, "--endpoint", server.url, "--model", "tutor"]

    def run(self, *options):
        return label.label(label.parse_args([str(arg) for arg in (*self.args, *options)]))

    def rows(self):
        return read_jsonl(self.output.read_bytes())


@pytest.fixture
def job(tmp_path, server, monkeypatch):
    monkeypatch.setenv(label.KEY, SECRET)
    return Job(tmp_path, server)


def test_rows_are_ready_for_training(job, server):
    write_jsonl(job.input, [row := rows(1)[0] | {"client": "private"}])
    assert job.run("--judge-model", "critic") == 0
    record = {"model": "tutor", "wrote": ["labels", "evidence", "why", "why_not"], "judge": "critic"}
    added = {"labels": QUIET | {FIRST: "positive"}, "evidence": {FIRST: [15, 36]}}
    added |= {"why": "The why reason.", "why_not": "The why_not reason."}
    assert job.rows() == [row | added | {"teacher": record | {"scores": {"why": 5, "why_not": 4}}}]
    assert read_examples([job.output], TASK)[0].evidence == {0: (15, 36)}
    assert [request["model"] for request in server.requests] == ["tutor"] * 3 + ["critic"]
    for request in server.requests:
        assert request["temperature"] == 0.1
        assert request["messages"][0]["content"].startswith(label.GUIDE.read_text("utf-8").strip())
        assert "private" not in json.dumps(request)
    assert not job.errors.exists()


@pytest.mark.parametrize("path", sorted((ROOT / "tasks").glob("*.json")), ids=lambda path: path.stem)
def test_given_labels_and_reasons_stand(job, server, path):
    task = Task.load(path)
    own = {"labels": {task.aspects[0]: task.classes[1]}, "why": "Mine."}
    write_jsonl(job.input, [rows(1)[0] | own])
    assert job.run("--task", path, "--no-judge") == 0
    assert [kind(request) for request in server.requests] == ["why_not"]
    assert read_examples([job.output], task)[0].row.items() >= own.items()


def test_another_task_needs_a_guide_to_label(job, server, tmp_path):
    task = ["--task", ROOT / "tasks" / "sustainability.json"]
    with pytest.raises(ValueError, match="--guide"):
        job.run(*task)
    assert not server.requests
    (tmp_path / "guide.md").write_text("Green rules.")
    assert job.run(*task, "--guide", tmp_path / "guide.md") == 0
    assert job.rows()[0]["labels"] == {"sustainability": "sustainable"} and "evidence" not in job.rows()[0]
    assert server.requests[0]["messages"][0]["content"].startswith("Green rules.")


@pytest.mark.parametrize(
    "step, reply, message",
    [
        ("labels", completion(None, refusal="No."), "refused"),
        ("labels", completion(QUIET, "content_filter"), "refused"),
        ("labels", completion(QUIET | {"refusal": "No."}), "refused"),
        ("labels", completion(QUIET, "length"), "cut off"),
        ("labels", completion("I cannot help, so no signal."), "not a JSON object"),
        ("labels", completion({FIRST: "no signal"}), "is None"),
        ("labels", completion(QUIET | {FIRST: "neutral"}), "'neutral'"),
        ("labels", completion(QUIET | {FIRST: {"label": "negative", "sentence": 3}}), "not 1 to 2"),
        ("labels", {"choices": []}, "not a chat completion"),
        ("why", completion({"reason": "I'm sorry, I can't."}), "refused"),
        ("why_not", completion({"reason": " "}), "no reason"),
        ("scores", completion({"why": 6, "why_not": 1}), "1 to 5"),
    ],
)
def test_a_bad_reply_is_an_error_and_is_bought_again_only_on_request(job, server, step, reply, message):
    server.fault = lambda request: reply if kind(request) == step and "Café 1" in str(shown(request)) else None
    assert job.run() == 1
    (error,) = read_jsonl(job.errors.read_bytes())
    assert (error["line"], error["id"]) == (2, 1) and message in error["error"]
    assert [example.row["id"] for example in read_examples([job.output], TASK)] == [0, 2]
    paid, server.fault = len(server.requests), lambda request: None
    assert job.run() == 1 and len(server.requests) == paid
    assert job.run("--retry-errors") == 0 and len(server.requests) == 13
    assert [row["id"] for row in job.rows()] == [0, 1, 2] and not job.errors.exists()


def test_bad_rows_cost_nothing(job, server):
    row = rows(1)[0]
    bad = [[], {"text": "x"}, row | {"labels": {FIRST: "good"}}, row | {"label": "positive"}, row | {"why": "So."}]
    job.input.write_bytes(write_jsonl(job.input, bad).read_bytes() + b"{\n\xff\n")
    assert job.run() == 1 and not server.requests
    assert [error["line"] for error in read_jsonl(job.errors.read_bytes())] == [1, 2, 3, 4, 5, 6, 7]


def test_a_signal_for_an_absent_company_is_an_error(job):
    write_jsonl(job.input, [rows(1)[0] | {"company": "Halden"}])
    assert job.run() == 1 and "aliases" in job.errors.read_text()


def test_rate_limits_and_server_faults_are_retried(job, server):
    faults = [(status, {}, {"retry-after-ms": 1}) for status in (429, 503, 429)]
    server.fault = lambda request: faults.pop() if faults else None
    assert job.run("--workers", 1) == 0 and len(server.requests) == 15


def test_a_rejected_request_fails_only_its_row_and_is_sent_again(job, server):
    server.fault = lambda request: (400, "too long", {}) if "Café 1" in str(shown(request)) else None
    assert job.run() == 1 and "too long" in job.errors.read_text()
    server.fault = lambda request: None
    assert job.run() == 0


@pytest.mark.parametrize("status", [401, 404, 429])
def test_a_fault_of_the_whole_endpoint_stops_the_run(job, server, status):
    server.fault = lambda request: (status, {}, {})
    with pytest.raises(OSError, match=f"answered {status}"):
        job.run("--workers", 1, "--retries", 0)
    assert len(server.requests) == 1 and not job.output.exists()


def test_requests_overlap_and_rows_keep_their_order(job, server):
    together = threading.Barrier(3, timeout=60)

    def meet(request):
        together.wait()

    server.fault = meet
    assert job.run("--workers", 3, "--retries", 0) == 0
    assert [row["id"] for row in job.rows()] == [0, 1, 2]


def test_repeated_and_earlier_rows_are_not_paid_for_twice(job, server):
    write_jsonl(job.input, rows(1) * 4)
    assert job.run() == 0 and (len(job.rows()), len(server.requests)) == (4, 4)
    write_jsonl(job.input, rows(2)[::-1])
    assert job.run() == 0 and len(server.requests) == 8


def test_a_killed_run_loses_only_the_request_that_was_out(job, server):
    server.fault = lambda request: process.kill() if len(server.requests) == 6 else None
    process = subprocess.Popen([sys.executable, ROOT / "label.py", *job.args, "--workers", "1"])
    assert process.wait() != 0 and not job.output.exists()
    assert job.run() == 0 and (len(job.rows()), len(server.requests)) == (3, 13)


def test_nothing_is_overwritten(job, server, tmp_path):
    job.run()
    with pytest.raises(RowError, match="name a new output"):
        job.run("--model", "another")
    with pytest.raises(RowError, match="name a new output"):
        job.run("--output", job.input)
    with sole_writer(job.output), pytest.raises(OSError, match="another run"):
        job.run()
    job.errors.write_text("mine\n")
    with pytest.raises(RowError, match="not a list"):
        job.run()
    job.output.write_bytes(edited := job.output.read_bytes().replace(b"positive", b"negative"))
    with pytest.raises(RowError, match="has rows"):
        job.run()
    assert job.output.read_bytes() == edited and len(server.requests) == 12


def test_a_newer_store_is_refused(job, tmp_path):
    job.run()
    sqlite3.connect(tmp_path / label.STORE).execute("PRAGMA user_version = 2")
    with pytest.raises(ValueError, match="format version"):
        job.run()


def test_the_environment_sends_nothing_anywhere(job, server, other, monkeypatch):
    for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, other.url)
    for name in ("NO_PROXY", "no_proxy", label.KEY):
        monkeypatch.delenv(name, raising=False)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "CUSTOM_HEADERS"):
        monkeypatch.setenv(f"OPENAI_{name}", "X-Note: ambient")
    with pytest.raises(SystemExit):
        label.parse_args([str(job.input), "--output", str(job.output), "--model", "tutor"])
    with pytest.raises(ValueError, match="full URL"):
        job.run("--endpoint", "")
    assert job.run() == 0 and not other.requests
    assert "ambient" not in "".join(server.headers)


def test_a_named_proxy_is_used(job, server, other):
    assert job.run("--proxy", other.url) == 0 and (len(server.requests), len(other.requests)) == (0, 12)


def test_a_redirect_is_not_followed(job, server, other):
    server.fault = lambda request: (307, {}, {"Location": f"{other.url}/chat/completions"})
    with pytest.raises(OSError, match="redirects"):
        job.run()
    assert not other.requests


def test_the_teachers_key_does_not_reach_another_judge(job, server, other):
    assert job.run("--judge-endpoint", other.url) == 0
    assert all(SECRET in headers for headers in server.headers)
    assert len(other.headers) == 3 and SECRET not in "".join(other.headers)


def test_the_key_is_never_shown_or_stored(job, server, tmp_path):
    replies = [(401, f"bad key {SECRET}", {}), (400, SECRET, {}), completion(SECRET)]
    server.fault = lambda request: replies.pop()
    done = run_script("label.py", *job.args, "--workers", 1, env=os.environ | {"OPENAI_LOG": "debug"})
    assert done.returncode == 2 and b"bad key [key]" in done.stderr and b"Traceback" not in done.stderr
    for data in (done.stdout, done.stderr, *(path.read_bytes() for path in tmp_path.iterdir())):
        assert SECRET.encode() not in data


def test_usual_wrappings_and_long_reasons_are_read():
    content = '<think>{"reason": "No."}</think>\n```json\n{"reason": "Norvik Inc. grew 2.5%. It won. More."}\n```'
    assert parse_reason(read_answer(json.dumps(completion(content)))) == "Norvik Inc. grew 2.5%. It won."


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 6) | st.text(max_size=8) | st.sampled_from(TASK.classes),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["label", "sentence"]), inner),
    max_leaves=4,
)


@given(JSON)
def test_any_answer_gives_a_valid_field_or_a_row_error(value):
    row, fields = rows(1)[0], {"labels": QUIET}
    with suppress(RowError):
        fields = parse_labels(QUIET | {FIRST: value}, TASK, split_sentences(row["text"]))
        assert fields["labels"][FIRST] == (value["label"] if isinstance(value, dict) else value)
    assert parse_example(row | fields, TASK, 0).targets.sum() == 5
    with suppress(RowError):
        assert len(split_sentences(parse_reason({"reason": value}))) in (1, 2)
    with suppress(RowError):
        assert parse_scores({"why": value, "why_not": 1})["why"] in range(1, 6)
    with suppress(RowError):
        assert read_answer(json.dumps(completion(value))) == value
