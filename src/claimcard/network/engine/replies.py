"""Sessions whose outcome is a generated reply. The judge's score of each reply is the model's single output."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core import progress
from claimcard.core.arrays import Indices, to_numpy
from claimcard.core.errors import InputError
from claimcard.core.user_code import out_of_memory
from claimcard.model.cache import key_of
from claimcard.network.edits import Run, run_key_parts
from claimcard.network.engine.generation import (
    Reply,
    decode_replies,
    generate_batch,
    generation_batches,
    resolve_option,
)
from claimcard.network.engine.generation_edits import GenerationBatch
from claimcard.network.engine.session import Reduce, Session
from claimcard.network.forward import NoGradientError
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.inputs.truncation import token_limit

ENGINE = "generation"
# The generation settings that truncate the sampling distribution, in the order in which transformers applies them.
WARPERS = {
    "top_h": "TopHLogitsWarper",
    "top_k": "TopKLogitsWarper",
    "top_p": "TopPLogitsWarper",
    "min_p": "MinPLogitsWarper",
    "typical_p": "TypicalLogitsWarper",
    "epsilon_cutoff": "EpsilonLogitsWarper",
    "eta_cutoff": "EtaLogitsWarper",
}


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
        self._options: dict[str, Any] = {"max_new_tokens": interface.generate, "num_return_sequences": 1}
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
        scores = torch.zeros(len(runs), len(rows), 1, dtype=torch.float64)
        for index, run in enumerate(runs):
            replies = self.replies(run, rows, lambda share, done=index: progress.advance((done + share) / len(runs)))
            scores[index, :, 0] = torch.tensor(judge(replies), dtype=torch.float64)
        return scores

    def replies(self, run: Run, rows: Indices, report: Callable[..., None] = progress.advance) -> list[str]:
        return [reply.text for reply in self.write(run, rows, report)]

    def write(self, run: Run, rows: Indices, report: Callable[..., None] = progress.advance) -> list[Reply]:
        self.check([run], len(rows))
        self.engine.used.add(ENGINE)
        if not run and self.unedited.keys() >= set(rows.tolist()):
            return [self.unedited[row] for row in rows.tolist()]
        request = key_of([rows, *run_key_parts(run), *self._generation_key(rows)]) if self.journal else ""
        by_item: dict[int, Reply] = {}
        for batch in generation_batches(self, run, rows):
            # Tokens are cached instead of scores, so that a different judge can reuse them.
            key = key_of([request, batch.items])
            if self.journal and (cached := self.journal.get(key)):
                tokens = torch.from_numpy(cached[0])
            else:
                tokens = self._generate(run, rows, batch)
                if self.journal:
                    self.journal.put(key, to_numpy(tokens), None)
            decoded = decode_replies(
                self.encoded, batch.rows[0], tokens, partial(resolve_option, self.encoded, self._options)
            )
            by_item |= dict(zip(batch.items.tolist(), decoded, strict=True))
            report(len(by_item) / len(rows))
        replies = [by_item[item] for item in range(len(rows))]
        if not run:
            self.store_unedited(rows, replies)
        return replies

    def store_unedited(self, rows: Indices, replies: Sequence[Reply]) -> None:
        for row, reply in zip(rows.tolist(), replies, strict=True):
            self.unedited[row] = reply
            if reply.non_answer:
                self.non_answers[row] = reply.non_answer

    def _generation_key(self, rows: Indices) -> list[Any]:
        """Return everything that determines a reply, other than the weights, the prompts and the edits."""
        marks = self.encoded.inputs.marks
        return [self.encoded.generation_config.to_dict(), [marks[row].draw for row in rows] if marks else None]

    def _generate(self, run: Run, rows: Indices, batch: GenerationBatch) -> Tensor:
        """Generate `[prompts, tokens]`. On an out-of-memory error, retry in two halves."""
        interface = self.encoded.interface
        choose = self._sampler(batch.rows[0]) if interface.temperature else None
        try:
            with self.trace.precise(), self.engine.tuned():
                return generate_batch(self, run, batch, choose, use_cache=True, **self._options).cpu()
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
            if len(batch.items) == 1:
                raise InputError("A single reply does not fit in memory. Shorten it, or use --dtype bf16.") from error
        halves = [
            self._generate(run, rows, GenerationBatch.of(run, rows, half)) for half in np.array_split(batch.items, 2)
        ]
        longest = max(half.shape[1] for half in halves)
        # The shorter half has already ended, and tokens after an end marker are ignored.
        return torch.cat([torch.nn.functional.pad(half, (0, longest - half.shape[1])) for half in halves])

    def _sampler(self, rows: Indices) -> Callable[[Tensor], Tensor]:
        """Return a function that samples by the Gumbel-max trick.

        A row's noise depends only on its draw, not on its batch or its edits. Two rows with the same noise select the
        same token nearly as often as their distributions allow.
        """
        import transformers

        encoded = self.encoded
        settings = {name: getattr(encoded.generation_config, name, None) for name in WARPERS}
        # A value of 0, or a probability of 1, turns a setting off.
        active = {
            name: value for name, value in settings.items() if value and (value < 1 or name in ("top_k", "min_p"))
        }
        warpers = [getattr(transformers, WARPERS[name])(value) for name, value in active.items()]
        streams = []
        for row in rows:
            draw = encoded.inputs.marks[row].draw if encoded.inputs.marks else ()
            streams.append(np.random.default_rng(draw or int(row if encoded.pair is None else encoded.pair[row])))

        def choose(scores: Tensor) -> Tensor:
            noise = np.stack([stream.standard_exponential(scores.shape[1], dtype=np.float32) for stream in streams])
            gumbel = -torch.from_numpy(noise).clamp_min(1e-30).log()
            scores = scores / encoded.interface.temperature
            for warper in warpers:
                scores = warper(None, scores)
            return scores + gumbel.to(scores.device)

        return choose
