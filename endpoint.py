"""Ask a named OpenAI-compatible endpoint, and keep its replies so that none is paid for twice."""

import hashlib
import json
import os
import re
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

import openai

from predict import Row, RowError, well_formed

STORE_VERSION = 1
TEMPERATURE = 0.1
WRAPPING = re.compile(r"\A\s*(?:<think>.*?</think>\s*)?(?:```(?:json)?)?|```\s*\Z", re.DOTALL)


class Replies:
    """Reply bodies by the hash of their request, each one on disk as soon as it arrives."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, threading.Lock()
        self.asking: dict[str, threading.Lock] = {}
        try:
            self.database = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
        except sqlite3.Error as error:
            raise OSError(f"{path}: {error}") from None
        if not self.run("SELECT name FROM sqlite_master"):
            self.run(f"PRAGMA user_version = {STORE_VERSION}")
        if self.run("PRAGMA user_version") != [(STORE_VERSION,)]:
            raise ValueError(f"{path} is not a reply store of format version {STORE_VERSION}; move it away")
        self.run("CREATE TABLE IF NOT EXISTS replies (request TEXT PRIMARY KEY, body TEXT NOT NULL)")

    def run(self, statement: str, *values: str) -> list[tuple]:
        try:
            with self.lock:
                return self.database.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise OSError(f"{self.path}: {error}") from None

    def get(self, request: str) -> str | None:
        found = self.run("SELECT body FROM replies WHERE request = ?", request)
        return found[0][0] if found else None

    def put(self, request: str, body: str) -> None:
        self.run("INSERT OR REPLACE INTO replies VALUES (?, ?)", request, body)

    def turn(self, request: str) -> threading.Lock:
        """Held while a request is out, so that a repeated row waits for the first one's reply."""
        with self.lock:
            return self.asking.setdefault(request, threading.Lock())


def connect(url: str, key: str, retries: int, timeout: float, proxy: str | None) -> openai.OpenAI:
    """A client that reaches `url` and nothing else, whatever the environment says."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("an endpoint must be a full URL, such as http://127.0.0.1:8000/v1")
    if "@" in parts.netloc or parts.query:
        raise ValueError("an endpoint's URL must have no password or query; put the key in the environment")
    if not re.fullmatch(r"[!-~]*", key):  # The HTTP library's own complaint would quote it.
        raise ValueError("the key has a space or a character that is not ASCII; copy it again")
    # Proxy variables and redirects would both take the text to a host that the user did not name.
    transport = openai.DefaultHttpxClient(trust_env=False, follow_redirects=False, proxy=proxy)
    # The client has no switch against adding headers, some of them secret, from OPENAI_* variables.
    with patch.dict(os.environ):
        for name in [name for name in os.environ if name.startswith("OPENAI_")]:
            del os.environ[name]
        return openai.OpenAI(
            base_url=url, api_key=key or "none", max_retries=retries, timeout=timeout, http_client=transport
        )


def read_answer(body: str) -> Row:
    """The JSON object in a chat completion. Anything else is an error: no answer is ever guessed."""
    try:
        choice = json.loads(body)["choices"][0]
        content, refusal = choice["message"].get("content") or "", choice["message"].get("refusal")
        bare, ending = WRAPPING.sub("", content), choice.get("finish_reason")
    except AttributeError, LookupError, RecursionError, TypeError, ValueError:
        raise RowError(f"the reply is not a chat completion: {body!r:.120}") from None
    if refusal or ending == "content_filter":
        raise RowError(f"the model refused: {refusal or ending!r:.120}")
    if ending == "length":
        raise RowError(f"the reply was cut off at the token limit: {content!r:.120}")
    try:
        answer = json.loads(bare)
    except RecursionError, ValueError:
        answer = None
    if not isinstance(answer, dict):
        raise RowError(f"the reply is not a JSON object: {content!r:.120}")
    if answer.get("refusal"):
        raise RowError(f"the model refused: {answer['refusal']!r:.120}")
    return answer


class Endpoint:
    """One model at one URL. A RowError is one row's fault, and an OSError would be every row's."""

    def __init__(self, client: openai.OpenAI, model: str, replies: Replies, extra: Row, retry_errors: bool) -> None:
        self.client, self.model, self.replies = client, model, replies
        self.extra, self.retry_errors = extra, retry_errors
        self.online = False  # While false, only stored replies are used.

    def ask[T](self, system: str, user: str, parse: Callable[[Row], T]) -> T:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": well_formed(user)}]
        request = {"temperature": TEMPERATURE, **self.extra, "model": self.model, "messages": messages}
        # `extra` is left out, so that raising a token limit for the rows that failed does not buy the rest again.
        name = hashlib.sha256(json.dumps([str(self.client.base_url), self.model, messages]).encode()).hexdigest()
        with self.replies.turn(name):
            if (body := self.replies.get(name)) is not None:
                try:
                    return parse(read_answer(body))
                except RowError:
                    if not self.retry_errors:
                        raise
            if not self.online:
                raise RowError("not asked")
            self.replies.put(name, body := self.send(request))
            return parse(read_answer(body))

    def send(self, request: Row) -> str:
        """The reply's body. The client retries rate limits, server errors and lost connections."""
        url, create = self.client.base_url, self.client.chat.completions.with_raw_response.create
        try:
            return self.redact(create(model=self.model, messages=request["messages"], extra_body=request).text)
        except openai.APITimeoutError:
            raise TimeoutError(f"{url} did not answer in time; raise --timeout or lower --workers") from None
        except openai.APIStatusError as error:
            status = error.status_code
            message = f"{url} answered {status}: {self.redact(error.response.text)!r:.300}"
            if status < 400:
                raise OSError(f"{url} redirects, and text goes only to a named endpoint; name the new URL") from None
            raise (OSError if status in (401, 402, 404, 405, 407, 429) else RowError)(message) from None
        except openai.APIError as error:
            raise OSError(self.redact(f"cannot reach {url}: {error.__cause__ or error}")) from None

    def redact(self, text: str) -> str:
        """Some servers echo the key. A short one is a placeholder such as "anything", which a reason may well hold."""
        key = self.client.api_key
        return text.replace(key, "[key]") if len(key) > 8 else text
