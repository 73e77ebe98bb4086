"""predict.py as a command: files as people save them, bad rows, signals and resuming."""

import io
import json
import shutil
import signal
import subprocess
import sys

import pytest
from conftest import ROOT, read_jsonl, run_script, toy_rows, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

import predict
from predict import MODEL_FILES, FinSent, ModelError, RowError, label_file, open_text

GOOD = b'{"id": 1, "company": "Norvik", "text": "Norvik profit rose on Monday."}'


@pytest.fixture(scope="module")
def model(toy_model):
    return FinSent.from_pretrained(toy_model, device="cpu")


def label(model, folder, data):
    (folder / "in.jsonl").write_bytes(data)
    output = io.BytesIO()
    with open_text(folder / "in.jsonl") as source:
        errors = label_file(model, source, output)
    return output.getvalue(), errors


def resume(model, folder):
    with open_text(folder / "in.jsonl") as source, open(folder / "out.jsonl", "a+b") as output:
        return label_file(model, source, output, resume=True)


def start(*args):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, ROOT / "predict.py", *args], **pipes)


@pytest.mark.parametrize("before", [b"", b"\xef\xbb\xbf", b"\n  \n"])
@pytest.mark.parametrize("between", [b"\r\n", b"\r", b"\n\n\n", b" \n\xef\xbb\xbf"])
def test_saved_forms_give_the_clean_result(model, tmp_path, before, between):
    assert label(model, tmp_path, before + GOOD + between + GOOD) == label(model, tmp_path, (GOOD + b"\n") * 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{oops", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"[1]", "must be an object"),
        (b'{"company": "Norvik", "text": "caf\xe9"}', "UTF-8"),
        (b'{"text": "Hello."}', "no 'company'"),
        (b'{"company": "Norvik", "text": null}', "must be a string"),
        (b'{"company": " ", "text": "Hello."}', "empty"),
        (b'{"company": "Norvik", "text": "Hello.", "aliases": "NVK"}', "list of strings"),
        (b'{"company": "Norvik", "text": "%s"}' % (b"a" * 500_001), "limit is 500,000"),
        (b"x" * 10_000_050, "limit of 10,000,000"),
    ],
    ids=range(10),
)
def test_a_bad_row_costs_only_itself(model, tmp_path, capsys, line, message):
    output, errors = label(model, tmp_path, b"\n".join([GOOD, b"", line, GOOD]))
    first, bad, last = read_jsonl(output)
    assert errors == 1 and first == last and first["aspects"]["results"]["label"] == "positive"
    assert bad["line"] == 3 and message in bad["error"] and message in capsys.readouterr().err


def test_input_fields_are_kept_as_they_were(model, tmp_path):
    line = b'{"price": 1.10, "big": 1e999, "company": "Norvik", "text": "Norvik \\ud83d profit fell\xe2\x80\xa8."}'
    output, errors = label(model, tmp_path, line)
    assert output.startswith(line[:-1] + b', "model"') and errors == 0


def test_a_field_with_an_output_name_is_not_lost(model, tmp_path):
    output, _ = label(model, tmp_path, b'{"model": "T", "input_model": 1, ' + GOOD[1:])
    row = json.loads(output)
    assert (row["input_input_model"], row["input_model"], row["model"]) == ("T", 1, model.id)


@given(lines=st.lists(st.one_of(st.just(GOOD), st.binary(max_size=12).map(lambda b: b"x" + b"".join(b.split())))))
def test_one_row_out_for_each_row_in(model, tmp_path_factory, lines):
    output, errors = label(model, tmp_path_factory.mktemp("rows"), b"\n".join(lines))
    assert ["aspects" in row for row in read_jsonl(output)] == [line == GOOD for line in lines]
    assert errors == sum(line != GOOD for line in lines)


def test_status_and_streams(toy_model):
    clean = run_script("predict.py", "--model", toy_model, input=GOOD)
    assert (clean.returncode, clean.stderr, len(read_jsonl(clean.stdout))) == (0, b"", 1)
    bad = run_script("predict.py", "--model", toy_model, input=b'{"id": "a"}\n' + GOOD)
    assert bad.returncode == 1 and read_jsonl(bad.stdout)[0].keys() == {"line", "id", "error"}
    missing = run_script("predict.py", "no-such-file.jsonl")
    assert missing.returncode == 2 and missing.stderr.count(b"\n") == 1 and b"no-such-file" in missing.stderr


def test_the_float32_path_is_quiet_too(toy_model):
    result = run_script("predict.py", "--model", toy_model, "--no-int8", input=GOOD)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_it_answers_a_waiting_pipe_and_ends_quietly(toy_model, ending):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it, and so would its child.
    with start("--model", toy_model) as process:
        for _ in range(3):
            process.stdin.write(GOOD + b"\n")
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["id"] == 1
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
            process.stdin.write(GOOD + b"\n")
            process.stdin.flush()
        assert process.wait(60) == (130 if ending == "interrupt" else 141)
        assert process.stderr.read() == b""


def test_it_reads_only_a_bounded_way_ahead():
    taken = []
    chunks = predict.read_ahead(predict.Line(taken.append(n) or n, "{}") for n in range(100_000))
    seen = 0
    for chunk in chunks:
        seen += len(chunk)
        assert len(taken) - seen <= predict.CHUNK_ROWS + 3
    assert seen == 100_000


def test_it_runs_alone_from_a_folder_of_links(toy_model, tmp_path):
    """As in the Hub's cache, where each file is a link to a blob with a hash for a name."""
    (tmp_path / "blobs").mkdir()
    for index, path in enumerate([ROOT / "predict.py", *(toy_model / name for name in MODEL_FILES)]):
        (tmp_path / path.name).symlink_to(shutil.copy(path, tmp_path / "blobs" / f"{index}abc"))
    result = subprocess.run([sys.executable, tmp_path / "predict.py"], input=GOOD, capture_output=True, cwd="/")
    assert json.loads(result.stdout)["aspects"]["results"]["label"] == "positive"


def test_two_first_runs_share_one_cache(toy_model, tmp_path, monkeypatch):
    monkeypatch.setenv("FINSENT_CACHE", str(tmp_path))
    first, second = start("--model", toy_model), start("--model", toy_model)
    assert first.communicate(GOOD) == second.communicate(GOOD)
    assert first.returncode == 0 and len(list(tmp_path.glob("*.onnx"))) == 1


def test_resume_from_any_byte(model, tmp_path):
    whole, errors = label(model, tmp_path, b"\n".join([GOOD, b"{oops", b'{"model": 2, ' + GOOD[1:], GOOD]))
    for size in [*range(0, len(whole), 7), len(whole) - 1, len(whole)]:
        (tmp_path / "out.jsonl").write_bytes(whole[:size])
        assert resume(model, tmp_path) == errors == 1
        assert (tmp_path / "out.jsonl").read_bytes() == whole


def test_resume_refuses_other_rows_and_keeps_them(model, tmp_path):
    whole, _ = label(model, tmp_path, GOOD)
    others = [whole.replace(b"rose", b"fell"), whole * 2, GOOD + b"\n", GOOD, b"my notes", b"[1]\n"]
    for data, error in [(whole.replace(model.id.encode(), b"00000000"), ModelError), *((o, RowError) for o in others)]:
        (tmp_path / "out.jsonl").write_bytes(data)
        with pytest.raises(error, match="name a new output"):
            resume(model, tmp_path)
        assert (tmp_path / "out.jsonl").read_bytes() == data


def test_resume_after_sigkill(model, toy_model, tmp_path):
    data = write_jsonl(tmp_path / "in.jsonl", toy_rows(300)).read_bytes()
    out = tmp_path / "out.jsonl"
    with start("--model", toy_model, "--output", out) as process:
        process.stdin.write(data[: len(data) // 2])
        process.stdin.flush()
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            pass
        second = run_script("predict.py", "--model", toy_model, "--output", out, input=data)
        process.kill()
    assert b"another run" in second.stderr and 0 < out.read_bytes().count(b"\n") < 300
    assert run_script("predict.py", "--model", toy_model, "--output", out, input=data).returncode == 0
    assert out.read_bytes() == label(model, tmp_path, data)[0]
