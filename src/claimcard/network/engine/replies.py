"""Written replies as the outcome: a run generates, and the judge's score of each reply is the model's one output."""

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
from claimcard.network.edits import Run, contents
from claimcard.network.engine.generation import Reply, lineups, replies_of, setting, written
from claimcard.network.engine.generation_edits import Lineup
from claimcard.network.engine.session import Session
from claimcard.network.forward import NoGradientError
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.inputs.truncation import token_limit

ENGINE = "generation"
# The settings of a generation config that narrow what is sampled, in the order in which transformers applies them.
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
    """States are those of the prompts.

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
                f"The longest prompt has {encoded.longest} tokens, and with its reply passes the model's {limit}. "
                "Shorten it, generate fewer, or if your deployment truncates prompts, give truncate= (--truncate)."
            )
        if interface.temperature and (beams := encoded.generation_config.num_beams or 1) > 1:
            raise InputError(
                f"The model's generation config has num_beams={beams}, and beam search cannot give a pair's members "
                "the same random numbers. Leave out the temperature, or set num_beams to 1."
            )

    def run(self, runs: Sequence[Run], rows: Indices | None = None) -> Tensor:
        """`[runs, rows, 1]`."""
        if torch.is_grad_enabled():
            raise NoGradientError("A written reply has no gradient. Use answers in its place for this.")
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
        request = key_of([rows, *contents(run), *self._how_written(rows)]) if self.journal else ""
        found: dict[int, Reply] = {}
        for lineup in lineups(self, run, rows):
            # The tokens are kept and not their scores, so that another judge reuses them.
            key = key_of([request, lineup.items])
            if self.journal and (kept := self.journal.get(key)):
                tokens = torch.from_numpy(kept[0])
            else:
                tokens = self._tokens(run, rows, lineup)
                if self.journal:
                    self.journal.put(key, to_numpy(tokens), None)
            made = replies_of(self.encoded, lineup.rows[0], tokens, partial(setting, self.encoded, self._options))
            found |= dict(zip(lineup.items.tolist(), made, strict=True))
            report(len(found) / len(rows))
        replies = [found[item] for item in range(len(rows))]
        if not run:
            self.keep_unedited(rows, replies)
        return replies

    def keep_unedited(self, rows: Indices, replies: Sequence[Reply]) -> None:
        for row, reply in zip(rows.tolist(), replies, strict=True):
            self.unedited[row] = reply
            if reply.non_answer:
                self.non_answers[row] = reply.non_answer

    def _how_written(self, rows: Indices) -> list[Any]:
        """What sets a reply besides the weights, the prompts and the edits."""
        marks = self.encoded.inputs.marks
        return [self.encoded.generation_config.to_dict(), [marks[row].draw for row in rows] if marks else None]

    def _tokens(self, run: Run, rows: Indices, lineup: Lineup) -> Tensor:
        """`[prompts, tokens]`. On running out of memory the batch is halved."""
        interface = self.encoded.interface
        choose = self._sampler(lineup.rows[0]) if interface.temperature else None
        try:
            with self.trace.precise(), self.engine.tuned():
                return written(self, run, lineup, choose, use_cache=True, **self._options).cpu()
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
            if len(lineup.items) == 1:
                raise InputError("One reply alone does not fit in memory. Shorten it, or use --dtype bf16.") from error
        halves = [self._tokens(run, rows, Lineup.of(run, rows, half)) for half in np.array_split(lineup.items, 2)]
        longest = max(half.shape[1] for half in halves)
        # A half that is shorter has ended, and nothing after an end marker is read.
        return torch.cat([torch.nn.functional.pad(half, (0, longest - half.shape[1])) for half in halves])

    def _sampler(self, rows: Indices) -> Callable[[Tensor], Tensor]:
        """Sampling by the Gumbel-max trick. A row's noise depends on its draw alone, and not on its batch or its edits.

        Two rows with the same noise pick the same token nearly as often as their distributions allow.
        """
        import transformers

        encoded = self.encoded
        stated = {name: getattr(encoded.generation_config, name, None) for name in WARPERS}
        # A value of 0, or a probability of 1, turns a setting off.
        active = {name: value for name, value in stated.items() if value and (value < 1 or name in ("top_k", "min_p"))}
        warpers = [getattr(transformers, WARPERS[name])(value) for name, value in active.items()]
        streams = []
        for row in rows:
            draw = encoded.inputs.marks[row].draw if encoded.inputs.marks else ()
            streams.append(np.random.default_rng(draw or int(row if encoded.pair is None else encoded.pair[row])))

        def choose(scores: Tensor) -> Tensor:
            waits = np.stack([stream.standard_exponential(scores.shape[1], dtype=np.float32) for stream in streams])
            gumbel = -torch.from_numpy(waits).clamp_min(1e-30).log()
            scores = scores / encoded.interface.temperature
            for warper in warpers:
                scores = warper(None, scores)
            return scores + gumbel.to(scores.device)

        return choose
