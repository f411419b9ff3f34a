"""Generating replies under several runs of edits, batch by batch.

Where possible, the runs share a tree of prefixes (`fast/decoding.py`), which is verified against the model's own
`generate`. Otherwise each run calls that method (`generation.py`).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from claimcard.core import progress
from claimcard.core.arrays import Flags, Indices
from claimcard.model.cache import key_of
from claimcard.network.devices import upload
from claimcard.network.edits import Run, needs_donor, run_key_parts, sites_of
from claimcard.network.engine.batches import Emit
from claimcard.network.engine.editing import Binding
from claimcard.network.engine.fast.decoding import decode
from claimcard.network.engine.fast.prefix import SharedPrefix
from claimcard.network.engine.fast.resume import first_edit_time
from claimcard.network.engine.fast.sharing import KEPT_FRACTION
from claimcard.network.engine.generation import (
    BATCH_SAFE_OPTIONS,
    GENERATION_BUDGET_FACTOR,
    Reply,
    call_generate,
    decode_replies,
    generate_batch,
    generation_batches,
    has_batch_safe_config,
    resolve_option,
)
from claimcard.network.engine.generation_edits import GenerationBatch, check_supported
from claimcard.network.engine.session import Session
from claimcard.network.forward import StopPass
from claimcard.network.inputs.encoding import Encoded

MIN_SEQUENCES = 8  # Fewer do not repay the verification.
MIN_BATCH_SEQUENCES = 32
CHECKED_STEPS = 4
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

# Maps one step's scores, and the sequences that they belong to, to the scores whose argmax is the next token.
Choose: TypeAlias = Callable[[Tensor, Indices], Tensor]


class SharedGeneration(SharedPrefix):
    """Identifies this path to the engine, which verifies and drops it apart from the path for scores."""


@dataclass(frozen=True)
class Settings:
    """The `options` for `generate`, which include `max_new_tokens`. A reply is greedy if `temperature` is 0."""

    options: Mapping[str, Any]
    temperature: float = 0.0

    @property
    def steps(self) -> int:
        return self.options["max_new_tokens"]


def can_share(session: Session, runs: Sequence[Run], rows: int, options: Mapping[str, Any]) -> bool:
    encoded, engine = session.encoded, session.engine
    are_safe = all(
        name in BATCH_SAFE_OPTIONS or (name, options[name]) == ("num_return_sequences", 1) for name in options
    )
    is_greedy = are_safe and has_batch_safe_config(encoded) and (encoded.generation_config.num_beams or 1) == 1
    is_wanted = options.get("use_cache", True) and len(runs) * rows >= MIN_SEQUENCES
    if not (is_greedy and is_wanted and engine.sharing.is_possible):
        return False
    with engine.tuned():
        is_exact = engine.sharing.is_exact(options["max_new_tokens"] - 1)
    return is_exact and engine.allows(SharedGeneration, sites_of(runs))


def write_replies(session: Session, runs: Sequence[Run], rows: Indices, settings: Settings) -> list[list[Reply]]:
    """Return each run's reply to each row. Finished batches are kept in the session's journal, if it has one."""
    if not runs:
        return []
    for run in runs:
        check_supported(session, run)
    encoded, journal = session.encoded, session.journal
    option = partial(resolve_option, encoded, settings.options)
    replies: dict[tuple[int, int], Reply] = {}
    marks = encoded.inputs.marks
    # Besides the weights, the prompts and the edits, these determine a reply.
    context = journal and key_of([encoded.generation_config.to_dict(), marks and [marks[row].draw for row in rows]])

    def write(indices: Sequence[int], batches: Callable[[Callable[[Indices], bool]], Iterator[Binding]]) -> None:
        own_runs = [runs[index] for index in indices]
        # Tokens are cached instead of scores, so that a different judge can reuse them.
        request = journal and key_of(["replies", context, rows, *(p for run in own_runs for p in run_key_parts(run))])
        unsaved: dict[tuple[int, int], Tensor] = {}

        def add(items: Indices, result: tuple[int, Tensor]) -> None:
            number, tokens = result
            decoded = decode_replies(encoded, rows[items], tokens, option)
            for item, own, reply in zip(items.tolist(), tokens, decoded, strict=True):
                replies[indices[number], item] = reply
                unsaved[number, item] = own
            progress.advance(len(replies) / (len(runs) * len(rows)))

        def load_cached(items: Indices) -> bool:
            if not (cached := journal and journal.get(key_of([request, items]))):
                return False
            for number, tokens in enumerate(cached[0]):
                add(items, (number, torch.from_numpy(tokens)))
            session.engine.adopt(cached[1])
            return True

        def save(items: Indices) -> None:
            tokens = [
                [unsaved.pop((number, item)).numpy() for item in items.tolist()] for number in range(len(indices))
            ]
            if journal:
                journal.put(key_of([request, items]), np.array(tokens), session.engine.history)

        session.each_batch(partial(_write_batch, settings), own_runs, batches(load_cached), add, save)

    if can_share(session, runs, len(rows), settings.options):
        for indices in _runs_to_batch(session, runs, rows, settings.steps):
            own_runs = [runs[index] for index in indices]
            max_rows = max(_max_sequences(session, own_runs, rows, settings.steps) // len(indices), 1)
            write(indices, partial(session.bindings, own_runs, rows, (), max_rows=max_rows))
    else:
        for index, run in enumerate(runs):
            write([index], partial(_ordinary_bindings, session, run, rows))
    return [[replies[index, item] for item in range(len(rows))] for index in range(len(runs))]


def _runs_to_batch(session: Session, runs: Sequence[Run], rows: Indices, steps: int) -> Iterator[list[int]]:
    """Yield the indices of runs that share batches.

    A batch skips only the layers before its earliest edit. So runs that begin at different sites are put together only
    if they would leave a batch less than half full.
    """
    sequences = _max_sequences(session, runs, rows, steps)
    times = [first_edit_time(session.points, run) if run else 0 for run in runs]
    together: list[int] = []
    for index in np.argsort(times, kind="stable").tolist():
        is_filled = bool(together) and times[index] > times[together[-1]] and 2 * len(together) * len(rows) >= sequences
        if is_filled or len(together) == sequences:
            yield together
            together = []
        together.append(index)
    yield together


def _max_sequences(session: Session, runs: Sequence[Run], rows: Indices, steps: int) -> int:
    """Return how many sequences fill a batch, within the memory for their keys and values and for their first pass."""
    sharing = session.engine.sharing
    points = [session.hook_point(site) for site in sites_of(runs)]
    suffix = int((session.encoded.lengths[rows] - sharing.first_positions(rows, points)).max())
    texts = 1 + max(bool(run) + sum(map(needs_donor, run)) for run in runs)
    in_cache = max(sharing.capacity(KEPT_FRACTION) // (suffix + texts * steps), MIN_BATCH_SEQUENCES)
    in_first_pass = max(GENERATION_BUDGET_FACTOR * session.trace.tokens_per_batch() // suffix, 1)
    return min(sharing.max_rows, in_cache, in_first_pass)


def _ordinary_bindings(
    session: Session, run: Run, rows: Indices, is_done: Callable[[Indices], bool]
) -> Iterator[Binding]:
    for batch in generation_batches(session, run, rows):
        if not is_done(batch.items):
            yield Binding(session.encoded, session.encoded.batch(rows, batch.items), batch.items, {})


def _write_batch(
    settings: Settings, session: Session, runs: Sequence[Run], binding: Binding, emit: Emit, share: slice
) -> None:
    """Emit each run's index with its `[rows, steps]` tokens."""
    items, rows = binding.items, binding.batch.rows
    runs = [tuple(edit._for_items(items) for edit in run) for run in runs]
    binding = replace(binding, items=np.arange(len(items)))
    if binding.is_for_tree:
        shared = partial(_write_shared, settings, session, runs, binding)
        if (written := session.engine.attempt(SharedGeneration, sites_of(runs), shared)) is not None:
            for index, tokens in enumerate(written):
                emit(items, (index, torch.from_numpy(tokens.copy())))
            return
    for index, run in enumerate(runs):
        for batch in generation_batches(session, run, rows):
            sampler = _sampler(session.encoded, batch.rows[0], settings.temperature) if settings.temperature else None
            choose = sampler and partial(_for_every_sequence, sampler)
            with session.engine.tuned():
                tokens = generate_batch(session, run, batch, choose, **{"use_cache": True, **settings.options}).cpu()
            # Tokens after the end of a reply are ignored.
            emit(items[batch.items], (index, torch.nn.functional.pad(tokens, (0, settings.steps - tokens.shape[1]))))


def _for_every_sequence(choose: Choose, scores: Tensor) -> Tensor:
    return choose(scores, np.arange(len(scores)))


def _write_shared(settings: Settings, session: Session, runs: Sequence[Run], binding: Binding) -> Indices:
    """Generate on the tree. At each new set of sites, verify the first steps of the longest prompt's reply."""
    rows, engine = binding.batch.rows, session.engine
    sampler = _sampler(session.encoded, rows, settings.temperature) if settings.temperature else None
    item = int(session.encoded.lengths[rows].argmax())
    seen: list[tuple[Indices, Tensor]] = []

    def choose(scores: Tensor, sequences: Indices) -> Tensor:
        if len(seen) < CHECKED_STEPS:
            own = np.flatnonzero(sequences // len(runs) == item)
            seen.append((sequences[own] % len(runs), scores[upload(own, scores.device)]))
        return sampler(scores, sequences // len(runs)) if sampler else scores

    written = _decode(settings, session, runs, binding, choose)
    for sites, index in {sites_of([run]): index for index, run in enumerate(runs)}.items():
        with engine.first_of((SharedGeneration, sites)) as is_new:
            if is_new:
                actual = torch.stack([scores[np.argmax(ran == index)] for ran, scores in seen if index in ran])
                _check(settings, session, runs[index], binding, item, written[index, item, : len(actual)], actual)
    return written


def _decode(settings: Settings, session: Session, runs: Sequence[Run], binding: Binding, choose: Choose) -> Indices:
    """Decode with the logits processors and the stopping criteria that the model's `generate` builds."""
    encoded = session.encoded

    def loop(model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, **_: Any) -> Indices:
        ids = input_ids

        def step(sequences: Indices, logits: Tensor) -> tuple[Indices, Flags]:
            nonlocal ids
            # A processor may have a state for each sequence, so it also sees those that have finished.
            index = upload(sequences, ids.device)
            scores = logits.float().to(ids.device)
            if logits_processor:
                scores = logits_processor(ids, scores.new_zeros(len(ids), scores.shape[1]).index_copy(0, index, scores))
                scores = scores[index]
            tokens = choose(scores, sequences).argmax(-1)
            ids = torch.cat([ids, ids[:, -1].index_copy(0, index, tokens)[:, None]], 1)
            found = torch.stack([tokens, stopping_criteria(ids, None)[index].long()]).cpu().numpy()
            return found[0], found[1] > 0

        return decode(session.engine.sharing, session.points, binding, runs, step, settings.steps)

    options = {**settings.options, "use_cache": False, "custom_generate": loop}
    if stop_strings := resolve_option(encoded, options, "stop_strings"):  # A custom loop is not given the tokenizer.
        from transformers import StopStringCriteria

        options |= {"stop_strings": None, "stopping_criteria": [StopStringCriteria(encoded.tokenizer, stop_strings)]}
    with session.engine.tuned():
        return call_generate(session, binding.batch.rows.repeat(len(runs)), options)


def _check(
    settings: Settings, session: Session, run: Run, binding: Binding, item: int, tokens: Indices, actual: Tensor
) -> None:
    """Compare the `[steps, vocabulary]` scores behind a reply's first tokens with those of the model's `generate`."""
    alone = replace(binding.part(np.array([item])), items=np.arange(1))

    def forced(generate: Callable[[Run, Callable[..., Tensor]], Any], run: Run) -> Tensor:
        found: list[Tensor] = []

        def choose(scores: Tensor, *_: Any) -> Tensor:
            found.append(scores[0])
            if len(found) == len(tokens):
                raise StopPass
            return torch.zeros_like(scores).index_fill(1, upload(tokens[len(found) - 1, None], scores.device), 1)

        with suppress(StopPass):
            generate(run, choose)
        return _without_suppressed(torch.stack(found))

    def plain(run: Run, choose: Callable[..., Tensor]) -> None:
        batch = GenerationBatch.of(run, alone.batch.rows, alone.items)
        generate_batch(session, run, batch, choose, **{"use_cache": True, **settings.options})

    def fast(run: Run, choose: Callable[..., Tensor]) -> None:
        _decode(settings, session, [run], alone, choose)

    own_run = tuple(edit._for_items(np.array([item])) for edit in run)
    agreement = session.engine.agreement
    agreement.check(_without_suppressed(actual), own_run, session.points, partial(forced, plain), partial(forced, fast))


def _without_suppressed(scores: Tensor) -> Tensor:
    """Replace the −inf of each suppressed token by the step's highest score."""
    return torch.where(scores.isneginf(), scores.amax(-1, keepdim=True), scores)


def _sampler(encoded: Encoded, rows: Indices, temperature: float) -> Choose:
    """Return a function that samples by the Gumbel-max trick. It is given each sequence's index in `rows`.

    A row's noise depends only on its draw, not on its batch or its edits. Two rows with the same noise select the same
    token nearly as often as their distributions allow.
    """
    import transformers

    settings = {name: getattr(encoded.generation_config, name, None) for name in WARPERS}
    # A value of 0, or a probability of 1, turns a setting off.
    active = {name: value for name, value in settings.items() if value and (value < 1 or name in ("top_k", "min_p"))}
    warpers = [getattr(transformers, WARPERS[name])(value) for name, value in active.items()]
    streams = []
    for row in rows:
        draw = encoded.inputs.marks[row].draw if encoded.inputs.marks else ()
        streams.append(np.random.default_rng(draw or int(row if encoded.pair is None else encoded.pair[row])))

    def choose(scores: Tensor, items: Indices) -> Tensor:
        distinct, copies = np.unique(items, return_inverse=True)
        noise = np.stack([streams[item].standard_exponential(scores.shape[1], dtype=np.float32) for item in distinct])
        gumbel = -upload(noise, scores.device).clamp_min(1e-30).log()
        scores = scores / temperature
        for warper in warpers:
            scores = warper(None, scores)
        return scores + gumbel[upload(copies, scores.device)]

    return choose
