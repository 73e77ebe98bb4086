"""Turn raw rows into training rows with a teacher model. See docs/teacher.md.

python label.py raw.jsonl --output train.jsonl --endpoint http://127.0.0.1:8000/v1 --model NAME
"""

import argparse
import json
import os
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from predict import HERE, Line, Row, RowError, Task, open_text, positive, read_lines, render, run_command, sole_writer

try:
    from endpoint import Endpoint, Replies, connect
    from teacher import Teacher, given_labels
except ModuleNotFoundError as missing:
    sys.exit(f"error: label.py needs {missing.name}; run: pip install '.[label]'")

ASPECTS, GUIDE = HERE / "tasks" / "aspects.json", HERE / "docs" / "labelling.md"
KEY, STORE = "FINSENT_API_KEY", "label-replies.sqlite"

Result = tuple[Line, Row]  # A line, perhaps with an error, and the fields that it gains.


def read_rows(path: str, task: Task) -> list[Line]:
    with open_text(path) as file:
        lines = list(read_lines(file))
    if not lines:
        raise RowError(f"no rows in {path}")
    for line in lines:
        try:
            if line.error is None:
                given_labels(line.value, task)
        except RowError as error:
            line.error = str(error)
    return lines


def read_guide(path: Path | None, task: Task, lines: list[Line]) -> str:
    if path is None and task.aspects == Task.load(ASPECTS).aspects:
        path = GUIDE
    try:
        guide = path.read_text("utf-8-sig") if path else ""
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not guide.strip() and any(line.error is None and not given_labels(line.value, task) for line in lines):
        raise ValueError("some rows have no labels, and this task has no guide; give its rules with --guide FILE")
    return guide


def read_key(variable: str | None) -> str:
    """The key in a variable that the user named, which must then be set."""
    if variable and not os.environ.get(variable):  # The name is not shown: it may be a key given by mistake.
        raise ValueError("the variable named for a key is not set; give the variable's name, not the key")
    return os.environ[variable].strip() if variable else ""


def make_teacher(args: argparse.Namespace, task: Task, guide: str, replies: Replies) -> Teacher:
    def endpoint(url: str, model: str, key: str) -> Endpoint:
        client = connect(url, key, args.retries, args.timeout, args.proxy)
        return Endpoint(client, model, replies, args.request, args.retry_errors)

    key = read_key(args.key_env) or os.environ.get(KEY, "").strip()
    judge_url = args.judge_endpoint or args.endpoint
    judge_key = read_key(args.judge_key_env) or (key if judge_url == args.endpoint else "")
    judge = None if args.no_judge else endpoint(judge_url, args.judge_model or args.model, judge_key)
    return Teacher(task, guide, endpoint(args.endpoint, args.model, key), judge)


def set_online(teacher: Teacher, online: bool) -> None:
    for endpoint in filter(None, (teacher.writer, teacher.judge)):
        endpoint.online = online


def attempt(teacher: Teacher, line: Line) -> Result:
    try:
        return line, {} if line.error else teacher.teach(line.value)
    except RowError as error:
        return replace(line, error=str(error)), {}
    except OSError:
        set_online(teacher, False)  # At once: this thread would otherwise send the next row.
        raise


def teach_all(teacher: Teacher, lines: list[Line], workers: int) -> list[Result]:
    set_online(teacher, True)
    pool = ThreadPoolExecutor(workers)
    try:
        futures = [pool.submit(attempt, teacher, line) for line in lines]
        for future in tqdm(as_completed(futures), total=len(lines), unit=" rows", disable=None):
            line, _ = future.result()
            if line.error and teacher.writer.online:
                tqdm.write(f"line {line.number}: {line.error}", file=sys.stderr)
        return [future.result() for future in futures]
    finally:
        set_online(teacher, False)
        pool.shutdown(cancel_futures=True)  # Waits for the requests that are out, which are already paid for.


def check_outputs(output: Path, errors: Path, teacher: Teacher, lines: list[Line]) -> None:
    """Refuse to replace anything that this run would not write again from the stored replies."""
    if output.exists():
        again = {render(*attempt(teacher, line)) for line in lines}
        if not output.is_file() or not again.issuperset(output.read_bytes().splitlines(keepends=True)):
            raise RowError(f"{output} has rows that are not from this input and these options; name a new output")
    if errors.exists() and not re.fullmatch(rb'(?:\{"line": \d+, .*"error": .*\n)*', errors.read_bytes()):
        raise RowError(f"{errors} is not a list of label.py's errors; name a new output")


def write_rows(path: Path, results: list[Result]) -> None:
    """All or nothing, so that a half-written file is never trained on."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        with draft.open("wb") as file:
            file.writelines(render(*result) for result in results)
        draft.replace(path)


def label(args: argparse.Namespace) -> int:
    task = Task.load(args.task)
    lines = read_rows(args.input, task)
    guide = read_guide(args.guide, task, lines)
    output, errors = args.output, args.output.with_suffix(".errors.jsonl")
    with sole_writer(output), closing((replies := Replies(output.parent / STORE)).database):
        teacher = make_teacher(args, task, guide, replies)
        check_outputs(output, errors, teacher, lines)
        results = teach_all(teacher, lines, args.workers)
        bad = [result for result in results if result[0].error]
        write_rows(output, [result for result in results if not result[0].error])
        if bad:
            write_rows(errors, bad)
        else:
            errors.unlink(missing_ok=True)
    failed = f"; the others are listed in {errors}" if bad else ""
    print(f"{len(results) - len(bad)} of {len(results)} rows are in {output}{failed}", file=sys.stderr)
    return int(bool(bad))


def json_object(text: str) -> Row:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Have a teacher model write labels, evidence and reasons for rows.")
    add = parser.add_argument
    add("input", help="a JSONL file, or - for stdin")
    add("--output", type=Path, required=True, help="the training rows; run the same command again to resume")
    add("--endpoint", required=True, help="the base URL that the text is sent to, such as http://127.0.0.1:8000/v1")
    add("--model", required=True, help="the teacher's name at that endpoint")
    add("--key-env", metavar="NAME", help=f"the environment variable that holds the key (default: {KEY}, if set)")
    add("--task", type=Path, default=ASPECTS, help="a task file (default: tasks/aspects.json)")
    add("--guide", type=Path, help="the labelling rules (default: docs/labelling.md for the five aspects)")
    add("--judge-model", help="the model that scores the reasons (default: the teacher)")
    add("--judge-endpoint", help="the judge's base URL (default: the teacher's)")
    add("--judge-key-env", metavar="NAME", help="the variable that holds the judge's key")
    add("--no-judge", action="store_true", help="leave the reasons unscored")
    add("--workers", type=positive, default=4, help="requests at a time (default: %(default)s)")
    add("--retries", type=int, default=8, help="after a rate limit or a server's fault (default: %(default)s)")
    add("--timeout", type=positive, default=600, help="seconds to wait for a reply (default: %(default)s)")
    add("--retry-errors", action="store_true", help="pay to ask again where a reply was a refusal or malformed")
    add("--request", type=json_object, default={}, metavar="JSON", help='more request fields: {"max_tokens": 500}')
    add("--proxy", metavar="URL", help="an HTTP proxy; those in the environment are ignored")
    args = parser.parse_args(argv)
    if args.retries < 0:
        parser.error("--retries must be 0 or more")
    return args


if __name__ == "__main__":
    run_command(lambda: label(parse_args()))
