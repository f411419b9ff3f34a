"""Generated text as a result: `Subject.generate`, and sessions whose single output is a judge's score of each reply."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.data.examples import Examples
from claimcard.data.items import is_conversation
from claimcard.data.rows import Rows
from claimcard.network.edits import Run
from claimcard.network.engine.generation import (
    BATCH_SAFE_OPTIONS,
    Reply,
    check_generates,
    decode_replies,
    generate_batch,
    generation_batches,
    resolve_option,
)
from claimcard.network.engine.reply_batches import Settings, can_share, write_replies
from claimcard.network.engine.session import Reduce, Session
from claimcard.network.forward import NoGradientError
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.inputs.truncation import token_limit

ENGINE = "generation"
DEFAULT_NEW_TOKENS = 20


def generate(
    module: nn.Module,
    open_session: Callable[[Any], AbstractContextManager[Session]],
    text: Any,
    run: Run,
    **options: Any,
) -> Any:
    """Implement `Subject.generate`. `open_session` opens a session on the given inputs."""
    check_generates(module)
    is_single = _is_one_prompt(text)
    with open_session([text] if is_single else text) as session:
        encoded = session.encoded
        limit = resolve_option(encoded, options, "max_new_tokens")
        options["max_new_tokens"] = DEFAULT_NEW_TOKENS if limit is None else limit
        results = generate_continuations(session, run, np.arange(len(encoded)), **options)
    return results[0] if is_single else results


def _is_one_prompt(value: Any) -> bool:
    """Return whether `value` is a single prompt: a text, a conversation, a 2-tuple or a flat row of token ids."""
    if isinstance(value, Examples | Rows):
        return False
    if is_conversation(value):
        return True
    if isinstance(value, Mapping):
        value = value.get("input_ids")
    if isinstance(value, str) or not hasattr(value, "__len__"):
        return True
    if isinstance(value, Tensor):
        return value.ndim == 1
    if isinstance(value, list | tuple | np.ndarray) and len(value) and isinstance(value[0], Integral):
        return True
    return isinstance(value, tuple) and len(value) == 2


def generate_continuations(session: Session, run: Run, rows: Indices, **options: Any) -> list[Any]:
    """Generate a continuation of each prompt, greedily unless the options for `generate` specify otherwise.

    Each result is a text, or a list of texts if several sequences are requested. With `return_dict_in_generate`, it is
    the model's own output object.
    """
    session.check([run], len(rows))
    if can_share(session, [run], len(rows), options):
        return [reply.text for reply in write_replies(session, [run], rows, Settings(options))[0]]
    is_batch_safe = options.keys() <= BATCH_SAFE_OPTIONS
    results: dict[int, Any] = {}
    for batch in generation_batches(session, run, rows, allow_batching=is_batch_safe):
        if len(batch.rows) > 1 and not is_batch_safe:
            raise InputError("Patching from donors requires greedy generation. Remove the options of generate.")
        generated = generate_batch(session, run, batch, **options)
        if not isinstance(generated, Tensor):
            results[batch.items[0]] = generated
            continue
        replies = decode_replies(
            session.encoded, batch.rows[0], generated, partial(resolve_option, session.encoded, options)
        )
        texts = [reply.text for reply in replies]
        results |= dict(zip(batch.items, texts if len(texts) == len(batch.items) else [texts], strict=True))
    return [results[item] for item in range(len(rows))]


def session_for(encoded: Encoded) -> Session:
    return ReplySession(encoded) if encoded.interface.judge else Session(encoded)


class ReplySession(Session):
    """A session that generates replies and scores them with a judge. Captured activations are those of the prompts.

    Attributes:
        unedited: The reply to each row that has been run without edits.
    """

    def __init__(self, encoded: Encoded) -> None:
        super().__init__(encoded)
        self.unedited: dict[int, Reply] = {}
        interface = encoded.interface
        self._settings = Settings(
            {"max_new_tokens": interface.generate, "num_return_sequences": 1}, interface.temperature
        )
        limit = token_limit(self.trace.module, encoded.tokenizer)
        if limit and encoded.longest + (interface.generate or 0) - 1 > limit:
            raise InputError(
                f"The longest prompt has {encoded.longest} tokens, and with its reply exceeds the model's limit of "
                f"{limit}. Shorten it, generate fewer tokens, or if your deployment truncates prompts, pass truncate= "
                "(--truncate)."
            )
        if interface.temperature and (beams := encoded.generation_config.num_beams or 1) > 1:
            raise InputError(
                f"The model's generation config has num_beams={beams}, and beam search cannot give a pair's members "
                "the same random numbers. Leave out the temperature, or set num_beams to 1."
            )

    def run(self, runs: Sequence[Run], rows: Indices | None = None, reduce: Reduce | None = None) -> Tensor:
        """Return the judge's scores as `[runs, rows, 1]`. They are too few to need `reduce`."""
        if torch.is_grad_enabled():
            raise NoGradientError("A generated reply has no gradient. Use answers instead.")
        rows = self._rows(rows)
        judge = self.encoded.interface.judge
        assert judge is not None
        scores = [judge(replies) for replies in self.replies(runs, rows)]
        return torch.tensor(scores, dtype=torch.float64).reshape(len(runs), len(rows), 1)

    def replies(self, runs: Sequence[Run], rows: Indices) -> list[list[str]]:
        """Return each run's reply to each row."""
        self.check(runs, len(rows))
        self.engine.used.add(ENGINE)
        if not all(runs) and not self.unedited.keys() >= set(rows.tolist()):
            for row, reply in zip(rows.tolist(), self._write_unedited(rows), strict=True):
                self.unedited[row] = reply
                if reply.non_answer:
                    self.non_answers[row] = reply.non_answer
        edited = iter(write_replies(self, list(filter(None, runs)), rows, self._settings))
        by_run = [next(edited) if run else [self.unedited[row] for row in rows.tolist()] for run in runs]
        return [[reply.text for reply in replies] for replies in by_run]

    def _write_unedited(self, rows: Indices) -> list[Reply]:
        """Generate replies without edits, except those that an earlier audit in the suite has generated."""
        interface, marks = self.encoded.interface, self.encoded.inputs.marks
        is_per_input = not interface.temperature or (marks and all(marks[row].draw for row in rows))
        if not ((memo := interface.memo) and is_per_input and memo.fits(len(rows))):
            return write_replies(self, [()], rows, self._settings)[0]
        keys = self.memo_keys(rows)
        if len(missing := memo.missing(keys)):
            (written,) = write_replies(self, [()], rows[missing], self._settings)
            memo.add([keys[item] for item in missing], (written, self.engine.history))
        replies: dict[int, Reply] = {}
        for (written, history), own_rows, items in memo.find(keys):
            replies |= {item: written[row] for row, item in zip(own_rows, items, strict=True)}
            self.engine.adopt(history)
        return [replies[item] for item in range(len(rows))]
