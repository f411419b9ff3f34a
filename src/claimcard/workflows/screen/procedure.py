"""The steps of a screen, in order. `docs/how-to/screen.md` describes the same procedure."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Flags, Indices
from claimcard.core.errors import InputError, NoisyModelError, suggestion
from claimcard.core.stats import codes, stream
from claimcard.data.plain_inputs import PlainInputs, resolve_plain_inputs
from claimcard.data.units import independent_units, resampled_groups
from claimcard.evidence.options import AuditOptions, Margins
from claimcard.model.binding import bind_inputs
from claimcard.model.evaluation import (
    PREDICTOR_SAMPLE_ROWS,
    CachedEvaluator,
    as_noisy,
    first_pass,
    repeat_if_noisy,
    repeats_differ,
    truncated_rows,
)
from claimcard.model.interface import OnWorkers, with_workspace
from claimcard.model.runner import counting_calls, endpoint_of
from claimcard.model.subject import Subject, as_subject
from claimcard.workflows.screen import columns, images, texts
from claimcard.workflows.screen.changes import Pool, Proposals
from claimcard.workflows.screen.columns import own_changes
from claimcard.workflows.screen.confirmation import confirm
from claimcard.workflows.screen.findings import rank_suspects
from claimcard.workflows.screen.images import PixelFormat
from claimcard.workflows.screen.phrases import mine_phrases
from claimcard.workflows.screen.regions import mine_regions
from claimcard.workflows.screen.result import Screen

MIN_ROWS, MAX_ROWS = 20, 20_000
MINING_SHARE = 0.4
ROWS_FOR_CHANGES = 25_000  # The default budget for changed inputs, in addition to the first pass.
MAX_PASSES = 100
MIN_CALLS = 300  # Of an endpoint: enough for the first pass, the check for noise, and one suspect.
NEXT_STEP = "Decide which findings the model should not rely on. Pass the pairs of each to cc.audit or cc.repair."


def screen(
    model: Any,
    inputs: Any,
    label: Any = None,
    seed: int = 0,
    *,
    group: Any = None,
    changes: Mapping[str, Any] | None = None,
    skip: str | Collection[str] = (),
    budget: float | None = None,
    threshold: float | None = None,
    top: float | None = None,
    margins: Margins | None = None,
) -> Screen:
    """Search for the features that a model relies on, without naming any in advance.

    Args:
        model: A module, a `Subject`, or any predictor. It is not modified.
        inputs: Texts, images or a table, in any form that `Examples` accepts.
        label: Each input's task label, or the name of a frame's label column. Labels help to tell shortcuts from the
            task, and give the accuracy on rows where a feature points away from the label.
        seed: Seeds the split and every random change.
        group: An id shared by inputs that are not independent, or the name of a frame's id column.
        changes: Your own suspects, as a mapping from a name to any change that `make_pairs` accepts.
        skip: Names of built-in suspects to skip. `"stock"` skips all built-in suspects, and `"mined"` all mined ones.
        budget: The compute limit, in passes over the inputs. By default, one pass plus 25,000 changed inputs. An
            endpoint's `max_calls` also applies.
        threshold: The operating point that you deploy, as in `audit`.
        top: An alternative to `threshold`, as in `audit`.
        margins: The smallest effects that count as use.

    Returns:
        The ranked `findings`, every suspect's verdict, and the suspects that were not tested.

    Raises:
        InputError: If there are too few rows, no suspect applies to the inputs, or the model fails on them.

    Examples:
        >>> found = cc.screen(model, inputs)
        >>> cc.audit(model, found.findings[0].pairs).verdict.value
        'used'
    """
    options = AuditOptions.of(seed=seed, threshold=threshold, top=top, margins=margins)
    given = resolve_plain_inputs(inputs, label, group)
    return run_screen(as_subject(model, or_predictor=True), given, options, changes or {}, skip, budget)


def run_screen(
    subject: Subject,
    given: PlainInputs,
    options: AuditOptions,
    changes: Mapping[str, Any],
    skip: str | Collection[str],
    budget: float | None,
    workers: OnWorkers | None = None,
) -> Screen:
    with counting_calls(subject.interface), with_workspace(subject.interface):
        result = _screen(subject, given, options, changes, skip, budget, workers)
        endpoint = endpoint_of(subject.interface)
        return result.model_copy(update={"usage": endpoint._usage()}) if endpoint else result


def _screen(
    subject: Subject,
    given: PlainInputs,
    options: AuditOptions,
    changes: Mapping[str, Any],
    skip: str | Collection[str],
    budget: float | None,
    workers: OnWorkers | None,
) -> Screen:
    if not isinstance(changes, Mapping):
        raise InputError("Each change needs a name. Pass a dict, such as {'gender': cc.WordSwap({'he': 'she'})}.")
    skipped = {skip} if isinstance(skip, str) else set(skip)

    # 1. Run the model on the rows once, and split off the mining rows.
    model_inputs = bind_inputs(subject.interface, given.inputs)
    pool = build_pool(subject, replace(given, inputs=model_inputs), options, budget, workers)
    try:
        # 2. Collect the user's changes, the built-in ones for this input type, and those found in the mining rows.
        proposals = propose_changes(pool, changes, skipped)
        if not proposals.changes:
            raise InputError(
                "There is nothing to try. Built-in and mined suspects need single texts, images or a table, and must "
                "not all be skipped. Add your own with changes= (--function)."
            )

        # 3. Test each change on the confirming rows, with the audit's decision rule.
        tested, failed = confirm(pool, proposals.changes, options.margins)

        # 4. Rank the suspects: shortcuts first, and then by their effect on the user's data.
        suspects = rank_suspects(pool, tested)
    finally:
        pool.evaluate.close()

    notes = list(dict.fromkeys([*given.notes, *model_inputs.notes]))
    if len(pool.first) < len(given.inputs):
        notes.append(f"A random sample of {len(pool.first):,} of the {len(given.inputs):,} rows was screened.")
    if pool.is_noisy:
        notes.append("The model gives different outputs for the same input, so a second call was each pair's placebo.")
    if truncated := truncated_rows(subject, pool.inputs):
        notes.append(f"{truncated:,} row(s) were truncated, so the model did not read all of their text.")
    return Screen(
        model=subject.name,
        suspects=suspects,
        not_tried=failed | proposals.not_tried,
        rows=len(pool.first),
        mining_rows=len(pool.mining),
        passes=pool.evaluate.rows_run / len(given.inputs),
        decides=pool.outputs.decides,
        margins=options.margins,
        threshold=options.threshold,
        top=options.top,
        seed=options.seed,
        notes=notes,
        next_step=NEXT_STEP,
    )


def build_pool(
    subject: Subject,
    given: PlainInputs,
    options: AuditOptions,
    budget: float | None,
    workers: OnWorkers | None = None,
    for_mining: Flags | None = None,
) -> Pool:
    """Run the model on a random sample of the rows, and split the sample into mining and confirming rows.

    The split is random unless `for_mining` marks the mining rows.
    """
    if len(given.inputs) < MIN_ROWS:
        raise InputError(
            f"There are {len(given.inputs)} inputs. A screen needs {MIN_ROWS} or more, and works best with 2,000."
        )
    if budget is not None and not (isinstance(budget, Real) and 0 < budget < math.inf):
        raise InputError(f"budget is {budget!r}. Give a number of passes over the inputs, such as 10.")
    allowed = math.inf if budget is None else int(budget * len(given.inputs))
    most_rows = allowed / 2
    if endpoint := endpoint_of(subject.interface):
        endpoint._server.check_budget(MIN_CALLS)
        allowed = min(allowed, endpoint._server.calls_left - PREDICTOR_SAMPLE_ROWS)
        most_rows = allowed / 5  # Every call is paid for, and a screen learns most from the changed inputs.

    # Order the rows by content first, so that the result does not depend on their order in a file.
    content = codes(np.array(given.inputs.digests()))
    rng = stream(options.seed, "screen")
    rows = rng.permutation(np.argsort(content, kind="stable"))[: int(min(MAX_ROWS, max(most_rows, MIN_ROWS)))]
    inputs = given.inputs.take(rows)
    default = len(rows) + min(ROWS_FOR_CHANGES, MAX_PASSES * len(rows))
    total = int(min(allowed, default) if budget is None else allowed)
    if endpoint:
        progress.say(f"This screen makes at most {max(total, len(rows)) + PREDICTOR_SAMPLE_ROWS:,} calls.")
    with progress.stage("Running the model"):
        try:
            first, outputs = first_pass(subject, inputs, options.operating_point)
            is_noisy = bool((repeats_differ if endpoint else repeat_if_noisy)(subject, inputs, first))
        except NoisyModelError:
            first, outputs = first_pass(as_noisy(subject), inputs, options.operating_point)
            is_noisy = True
    if is_noisy:
        subject, workers = as_noisy(subject), None
    if not np.ptp(first.scores, axis=0).any():
        raise InputError("The model gives the same output for every input, so no effect can be measured.")
    row_ids = np.arange(len(rows))
    group = codes(given.group.codes[rows]) if given.group else row_ids
    units = independent_units(inputs, row_ids, group, first.scores)
    # A table with few categories has few distinct rows. They can still show use, but count once towards a clearance.
    group = resampled_groups(units, group, row_ids, 0 * row_ids) if inputs.as_table() is not None else units
    is_mining = _choose_mining_rows(group, rng) if for_mining is None else for_mining[rows]
    return Pool(
        inputs=inputs,
        first=first,
        outputs=outputs,
        label=given.label and given.label.take(rows),
        group=group,
        mining=np.flatnonzero(is_mining),
        confirming=np.flatnonzero(~is_mining),
        evaluate=CachedEvaluator(subject, inputs, first, workers),
        budget=total,
        seed=options.seed,
    )


def _choose_mining_rows(group: Indices, rng: np.random.Generator) -> Any:
    """Return a mask of the mining rows. No group is split."""
    count = group.max() + 1
    if count < 4:
        raise InputError(f"The rows form only {count} independent group(s). Add distinct rows, or use finer groups.")
    return rng.permutation(count)[group] < MINING_SHARE * count


def _is_a_table(pool: Pool) -> bool:
    """Return whether the inputs are tabular. A language model's integer inputs are token ids instead."""
    inputs = pool.inputs
    interface = pool.evaluate.subject.interface
    are_tokens = inputs.kind == "tensor" and interface.reads_text() and not interface.preprocess
    return inputs.kind == "table" or (inputs.table(pool.mining[:2]) is not None and not are_tokens)


def propose_changes(pool: Pool, changes: Mapping[str, Any], skipped: set[str]) -> Proposals:
    """Propose the user's changes, and the built-in and mined ones that are neither skipped nor replaced by those."""
    table = pool.inputs.as_table() if _is_a_table(pool) else None
    own = own_changes(pool, table, changes)
    stock = Proposals()
    pixel_format = PixelFormat.of(pool.inputs)
    if pool.inputs.kind == "text":
        stock = texts.stock_for_texts(pool)
    elif pixel_format is not None:
        stock = images.stock_for_images(pool, pixel_format)
    elif table is not None:
        stock = columns.stock_for_tables(pool, table)
    known: Sequence[str] = ["stock", "mined", *(change.name for change in stock.changes), *stock.not_tried]
    for name in sorted(skipped - set(known)):
        raise InputError(f"There is no suspect {name!r} to skip. {suggestion(name, known)}")
    selected = Proposals(not_tried=stock.not_tried | dict.fromkeys(sorted(skipped), "skipped on request"))
    if "stock" not in skipped:
        selected.changes = [change for change in stock.changes if change.name not in {*skipped, *changes}]

    mined = Proposals()
    if "mined" not in skipped and pool.inputs.kind == "text":
        mined = mine_phrases(pool)
    elif "mined" not in skipped and pixel_format is not None:
        mined = mine_regions(pool, pixel_format)
    return own + selected + mined
