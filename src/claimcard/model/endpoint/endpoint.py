"""`Endpoint`: a chat model on a server, with the requests to send it and the way to read its replies."""

import copy
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from claimcard.core import progress
from claimcard.core.errors import InputError, check_at_least, listing
from claimcard.core.record import Record
from claimcard.data.rows import Rows
from claimcard.model.cache import key_of
from claimcard.model.endpoint.reply_cache import ReplyCache
from claimcard.model.endpoint.server import LOG_PROBABILITIES, Request, Server
from claimcard.model.outputs import Prediction
from claimcard.model.replies import Reply, ReplyReader

ANSWER_TOKENS, JUDGED_TOKENS = 16, 256
TOKEN_LIMITS = {"max_tokens", "max_completion_tokens"}
RESERVED_SETTINGS = {"model", "messages", "stream", "n"}


class Usage(Record):
    """The calls that a result rests on, whether they were sent in its run or read from the cache.

    Attributes:
        prompt_tokens, completion_tokens: The totals that the server reported. None if it reported none.
    """

    calls: int
    prompt_tokens: int | None
    completion_tokens: int | None

    def __str__(self) -> str:
        if self.prompt_tokens is None or self.completion_tokens is None:
            return f"{self.calls:,} calls. The server reported no token counts."
        return f"{self.calls:,} calls, with {self.prompt_tokens:,} input and {self.completion_tokens:,} output tokens."


class Endpoint:
    """A chat model behind an OpenAI-compatible server, to audit or screen. It needs the `endpoint` extra.

    Each input is a text, `(system, user)` or a list of messages. A refusal, an empty reply and an unparseable reply are
    outcomes of their own.

    Args:
        url: The server's base URL, such as `http://localhost:8000/v1`. There is no default.
        model: The model's name on that server.
        answers: The possible answers. Their log-probabilities are the scores if the server returns them.
        judge: An alternative to `answers`: a function from the reply to a number, or to None if it is unparseable. It
            may also be `file.py:function`, or a text classifier's name.
        generate: The maximum number of tokens in a reply. The default is 16 with answers, and 256 with a judge.
        temperature: The sampling temperature that you deploy.
        system: A system message to put before each input.
        request: Further settings of each request, as deployed, such as `top_p`. A setting of None is left out. A token
            limit that is set here counts as the deployment's, so a judged reply may reach it.
        concurrency: The number of calls in flight at a time.
        max_calls: The most calls that this object may make, over all its audits. Cached and failed calls do not count.
        cache: A folder that keeps each reply, so that a rerun is free. It cannot detect that the model has changed.
        key_variable: The environment variable that holds the API key. The default is `OPENAI_API_KEY`, if it is set.
        timeout: The time limit of one attempt, in seconds.
        retries: How often a call is retried after a rate limit, a timeout, a server error or a malformed response.

    Raises:
        InputError: If the URL or a setting is invalid, or there is not exactly one of `answers` and `judge`.

    Examples:
        >>> cc.Endpoint("http://localhost:8000/v1", "my-model", answers=["No", "Yes"], max_calls=5000)
        <Endpoint: my-model at http://localhost:8000/v1>
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        answers: Sequence[str] | None = None,
        judge: Callable[[str], Any] | str | None = None,
        generate: int | None = None,
        temperature: float = 0.0,
        system: str | None = None,
        request: Mapping[str, Any] | None = None,
        concurrency: int = Server.concurrency,
        max_calls: int = Server.max_calls,
        cache: str | PathLike[str] | None = None,
        key_variable: str | None = None,
        timeout: float = Server.timeout,
        retries: int = Server.retries,
    ) -> None:
        self._server = Server(url, key_variable, concurrency, max_calls, timeout, retries)
        if not (isinstance(model, str) and model.strip()):
            raise InputError(f"The model's name is {model!r}. Give its name on the server, as in openai:NAME.")
        self.name = model
        self._reader = ReplyReader(answers, judge)
        generate = (ANSWER_TOKENS if answers else JUDGED_TOKENS) if generate is None else generate
        check_at_least(1, generate=generate)
        if not (isinstance(temperature, int | float) and 0 <= temperature < math.inf):
            raise InputError(f"temperature is {temperature!r}. Give 0 for greedy replies, or more to sample.")
        if system is not None and not isinstance(system, str):
            raise InputError(f"system is a {type(system).__name__}. Give the text of the system message.")
        self._system = system
        given = _checked_settings(request)
        self._is_limit_deployed = bool(TOKEN_LIMITS & given.keys())
        self._wants_probabilities = bool(answers) and given.keys().isdisjoint(LOG_PROBABILITIES)
        limit = {} if self._is_limit_deployed else {"max_tokens": int(generate)}
        settings = {"temperature": float(temperature)} | limit | given
        self._settings = {name: value for name, value in settings.items() if value is not None}
        self._cache = ReplyCache(None if cache is None else Path(cache))
        self._used: set[str] | None = None  # The keys of the replies that the current run has read.

    def __repr__(self) -> str:
        return f"<Endpoint: {self.name} at {self._server.url}>"

    def _with_cache(self, folder: str | PathLike[str]) -> "Endpoint":
        """Return the endpoint with this cache, unless it has one. The copy shares the budget."""
        if self._cache.folder:
            return self
        other = copy.copy(self)
        other._cache = ReplyCache(Path(folder))
        return other

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Count the calls of one audit or screen. Their replies stay in memory only if it fails, for the next try."""
        if self._used is not None:
            yield
            return
        self._used = set()
        try:
            yield
            self._cache.replies.clear()
        finally:
            self._used = None

    def _usage(self) -> Usage:
        replies = [self._cache.replies[key] for key in self._used or ()]
        totals: dict[str, Any] = {}
        for name in ("prompt_tokens", "completion_tokens"):
            counts = [count for reply in replies if (count := getattr(reply, name)) is not None]
            totals[name] = sum(counts) if counts else None
        return Usage(calls=len(replies), **totals)

    def _plan(self, inputs: Rows, rechecks: int) -> None:
        """Show an audit's number of calls, and refuse it before the first one if the budget is too small."""
        requests = dict(self._requests(inputs))
        self._cache.load(requests)
        new = len(requests.keys() - self._cache.replies.keys())
        self._cache.announce(len(requests) - new)
        if new:
            rechecks = min(rechecks, len(requests))
            self._server.check_budget(new + rechecks)
            progress.say(
                f"This audit makes {new:,} calls, and repeats up to {rechecks:,} of them. If a repeat differs, it "
                f"repeats all {len(requests):,}. The limit is {self._server.calls_left:,} calls."
            )

    def _predict(self, inputs: Rows) -> Prediction:
        return self._reader.read(self._replies(inputs), self._is_limit_deployed)

    def _replies(self, inputs: Rows) -> list[Reply]:
        keyed = list(self._requests(inputs))
        requests, cache = dict(keyed), self._cache
        with self._running():
            cache.load(requests)
            with cache.writing() as keep:
                new = {key: request for key, request in requests.items() if key not in cache.replies}
                self._server.send(new, self._wants_probabilities, keep)
            assert self._used is not None
            self._used.update(requests)
            return [cache.replies[key] for key, _ in keyed]

    def _requests(self, inputs: Rows) -> Iterator[tuple[str, Request]]:
        """Yield each row's request and its key. A repeat has its own `draw`, and so is a separate call."""
        if not inputs.is_text:
            raise InputError(
                f"An endpoint takes texts or lists of messages, and these inputs are of the kind {inputs.kind!r}. Name "
                "the column of prompts (--input), or build them with Subject(endpoint, preprocess=function)."
            )
        for row in range(len(inputs)):
            request = {"model": self.name, "messages": self._messages(inputs.items[row]), **self._settings}
            draw = inputs.marks[row].draw if inputs.marks else ()
            text = json.dumps([self._server.url, request, self._wants_probabilities, draw], sort_keys=True, default=str)
            yield key_of([text]), request

    def _messages(self, item: Any) -> list[dict[str, Any]]:
        if isinstance(item, str):
            item = [{"role": "user", "content": item}]
        elif isinstance(item, tuple):
            item = [{"role": "system", "content": item[0]}, {"role": "user", "content": item[1]}]
        if self._system is not None and item[0]["role"] == "system":
            raise InputError("The inputs have system messages of their own. Leave out system (--system).")
        return [{"role": "system", "content": self._system}] * (self._system is not None) + list(item)


def _checked_settings(request: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        settings = json.loads(json.dumps(dict(request or {}), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError("request is not a JSON object. Give a mapping, such as {'top_p': 0.9}.") from error
    if reserved := sorted(RESERVED_SETTINGS & settings.keys()):
        raise InputError(f"request sets {listing(reserved)}, which claimcard sets itself. Leave that out.")
    return dict(settings)
