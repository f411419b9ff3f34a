"""Sending chat requests to one server: concurrently, within a budget, and without revealing the key."""

import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from numbers import Real
from threading import Event, Lock
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, ValidationError

from claimcard.core import progress
from claimcard.core.errors import InputError, ModelError, UnavailableError, check_at_least, import_extra
from claimcard.model.replies import Reply, Token

Request: TypeAlias = dict[str, Any]
DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"
MAX_CONCURRENCY = 256
LOG_PROBABILITIES = {"logprobs": True, "top_logprobs": 5}  # Five is the most that every server allows.
STORED_TOKENS = 4
MIN_SECRET_LENGTH = 8  # A shorter key is a placeholder, which a reply may contain by chance.
REJECTED = (400, 413, 422)  # The statuses that blame one request, rather than the server or the account.


class _Alternative(BaseModel):
    token: str
    logprob: float = Field(allow_inf_nan=False)


class _Token(BaseModel):
    token: str
    top_logprobs: list[_Alternative]


class _Part(BaseModel):
    text: str = ""
    refusal: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None
    logprobs: Any = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(BaseModel):
    """The parts of a response that are read. The client itself accepts a body of any shape."""

    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


def _retry_if_malformed(response: Any) -> None:
    """Report a body that is no chat completion as a server error, so that the client retries it like one."""
    if response.is_success:
        try:
            is_complete = _Completion.model_validate_json(response.read()).choices[0].finish_reason != "error"
        except ValidationError:
            is_complete = False
        if not is_complete:
            response.status_code = 502
            response.headers["x-claimcard-malformed"] = "true"


@dataclass(eq=False)
class Server:
    """One server's address and limits. `calls` counts the replies received, against `max_calls`."""

    url: str
    key_variable: str | None = None
    concurrency: int = 8
    max_calls: int = 10_000
    timeout: float = 120.0
    retries: int = 8
    calls: int = 0
    _rejects_log_probabilities: set[str] = field(default_factory=set)  # The names of those models.

    def __post_init__(self) -> None:
        # The URL is not quoted in these messages, since a key may have been put in it.
        try:
            parts = urlsplit(self.url if isinstance(self.url, str) else "")
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or not self.url.isprintable():
            raise InputError("An endpoint needs its server's URL (--url), such as http://localhost:8000/v1.")
        if parts.username is not None or parts.query or parts.fragment:
            raise InputError(
                "The URL has a user name, a password or a query, which could be stored with the results. Remove it, "
                f"and put the key in the environment variable {DEFAULT_KEY_VARIABLE}."
            )
        self.url = parts.geturl().rstrip("/").removesuffix("/chat/completions")
        if self.key_variable is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", str(self.key_variable)):
            raise InputError("key_variable is not a name in capitals. Give the name of the variable, not the key.")
        check_at_least(1, concurrency=self.concurrency)
        check_at_least(0, max_calls=self.max_calls, retries=self.retries)
        if self.concurrency > MAX_CONCURRENCY:
            raise InputError(f"concurrency is {self.concurrency}. Give at most {MAX_CONCURRENCY}.")
        if not (isinstance(self.timeout, Real) and 0 < self.timeout < 1e6):
            raise InputError(f"timeout is {self.timeout!r}. Give a positive number of seconds.")

    @property
    def calls_left(self) -> int:
        return self.max_calls - self.calls

    def check_budget(self, calls: int) -> None:
        if calls > self.calls_left:
            raise UnavailableError(
                f"This needs {calls:,} new calls, and max_calls allows only {self.calls_left:,} more. Raise max_calls "
                "(--max-calls), or use fewer examples."
            )

    def send(
        self, requests: Mapping[str, Request], wants_probabilities: bool, keep: Callable[[str, Reply], None]
    ) -> None:
        """Pass each request's reply to `keep` as it arrives. After an error, calls in flight are still kept."""
        if not requests:
            return
        self.check_budget(len(requests))
        key = self._key()
        lock, stopped = Lock(), Event()

        def call(name: str, request: Request) -> None:
            if stopped.is_set():
                return
            try:
                reply = self._call(client, request, wants_probabilities, key)
                with lock:
                    self.calls += 1
                    keep(name, reply)
            except BaseException:
                stopped.set()
                raise

        with self._client(key) as client, ThreadPoolExecutor(self.concurrency) as pool:
            try:
                futures = [pool.submit(call, *each) for each in requests.items()]
                for done, future in enumerate(as_completed(futures), start=1):
                    future.result()
                    progress.advance(done / len(futures))
            finally:
                stopped.set()

    def _key(self) -> str:
        variable = self.key_variable or DEFAULT_KEY_VARIABLE
        key = os.environ.get(variable, "").strip()
        if self.key_variable and not key:
            raise UnavailableError("The environment variable that key_variable names is not set. Put the key in it.")
        if not re.fullmatch(r"[!-~]*", key):
            raise UnavailableError(f"The key in {variable} has a space or a character outside ASCII. Copy it again.")
        return key

    def _client(self, key: str) -> Any:
        openai = import_extra("openai", "endpoint")
        # A redirect, or a proxy for plain HTTP, would show the request to a server that the user did not name.
        transport = openai.DefaultHttpxClient(
            follow_redirects=False,
            trust_env=self.url.startswith("https:"),
            event_hooks={"response": [_retry_if_malformed]},
        )
        return openai.OpenAI(
            base_url=self.url,
            api_key=key or "none",
            timeout=self.timeout,
            max_retries=self.retries,
            http_client=transport,
        )

    def _call(self, client: Any, request: Request, wants_probabilities: bool, key: str) -> Reply:
        openai = import_extra("openai", "endpoint")

        def hidden(text: str) -> str:
            return text.replace(key, "[key]") if len(key) >= MIN_SECRET_LENGTH else text

        asks = wants_probabilities and request["model"] not in self._rejects_log_probabilities
        try:
            body = client.post("/chat/completions", body=request | (LOG_PROBABILITIES if asks else {}), cast_to=bytes)
            return _reply_of(_Completion.model_validate_json(body), hidden)
        except openai.APIStatusError as error:
            if error.code in ("content_filter", "content_policy_violation"):
                return Reply(text="", ending="refusal")
            status, detail = error.status_code, hidden(error.response.text)
            failure = self._failure(status, detail, "x-claimcard-malformed" in error.response.headers)
            may_be_unsupported = status in (400, 422) or "logprob" in detail.lower()
        except openai.APIError as error:
            cause = "timed out" if isinstance(error, openai.APITimeoutError) else "cannot be reached"
            failure, may_be_unsupported = self._down(cause), False
        if asks and may_be_unsupported:
            reply = self._call(client, request, False, key)
            self._rejects_log_probabilities.add(request["model"])
            return reply
        raise failure  # Outside the handlers, so that it has no chained error, which could hold the key.

    def _down(self, cause: str) -> UnavailableError:
        return UnavailableError(
            f"The server at {self.url} {cause}, even after {self.retries:,} retries. Check the server, and run this "
            "again: the finished calls are kept."
        )

    def _failure(self, status: int, detail: str, is_malformed: bool) -> InputError:
        detail = " ".join(detail.split())[:200]
        if is_malformed:
            return self._down("returns something other than a chat completion")
        if status in REJECTED:
            return ModelError(
                f"The server rejected a request with status {status:,} ({detail}). Check the inputs and the request's "
                "settings. To leave a setting out, pass it as null, as in --request '{\"temperature\": null}'."
            )
        if status == 429:
            return self._down("still limits the rate of calls (try a lower concurrency)")
        if status >= 500 or status in (408, 409):
            return self._down(f"fails with status {status:,} ({detail})")
        if status in (401, 403):  # The server's message may quote part of the key.
            variable = self.key_variable or DEFAULT_KEY_VARIABLE
            return UnavailableError(f"The server refused access (status {status:,}). Check the key in {variable}.")
        if status < 400:
            return UnavailableError("The server redirects the request, which is never followed. Give the final URL.")
        return UnavailableError(
            f"The server answered with status {status:,} ({detail}). Check the model's name, and the URL, which "
            "usually ends in /v1."
        )


def _reply_of(completion: _Completion, hidden: Callable[[str], str]) -> Reply:
    choice, usage = completion.choices[0], completion.usage or _Usage()
    content, refusal = choice.message.content or "", choice.message.refusal
    if isinstance(content, list):
        refusal = refusal or "".join(part.refusal for part in content)
        content = "".join(part.text for part in content)
    ending: Any = "length" if choice.finish_reason == "length" else "stop"
    if refusal or choice.finish_reason == "content_filter":
        ending = "refusal"
    try:
        tokens = [_Token.model_validate(each) for each in choice.logprobs["content"][:STORED_TOKENS]]
    except (TypeError, KeyError, ValidationError):
        tokens = []
    return Reply(
        text=hidden(content or refusal or ""),
        ending=ending,
        tokens=tuple(
            Token(text=hidden(each.token), alternatives=[(hidden(a.token), a.logprob) for a in each.top_logprobs])
            for each in tokens
        ),
        **usage.model_dump(),
    )
