"""The screen, from top to bottom. `docs/how-to/screen.md` is the same procedure in words."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError, NoisyModelError, suggestion
from claimcard.core.stats import codes, stream
from claimcard.data.plain_inputs import Given, given_rows
from claimcard.data.tables import Table
from claimcard.data.units import independent_units, resampled_groups
from claimcard.evidence.options import AuditOptions, Margins
from claimcard.model.binding import as_taken
from claimcard.model.evaluation import Asker, Elsewhere, as_noisy, first_pass, second_call, truncated_rows
from claimcard.model.subject import Subject, as_subject
from claimcard.workflows.screen import columns, images, texts
from claimcard.workflows.screen.changes import Pool, Proposals
from claimcard.workflows.screen.columns import own_changes
from claimcard.workflows.screen.confirmation import confirm
from claimcard.workflows.screen.findings import ranked
from claimcard.workflows.screen.images import Pixels
from claimcard.workflows.screen.phrases import mined_phrases
from claimcard.workflows.screen.regions import mined_places
from claimcard.workflows.screen.result import Screen

FEWEST_ROWS, MOST_ROWS = 20, 20_000
MINING_SHARE = 0.4
ROWS_FOR_CHANGES = 25_000  # By default, besides the first pass.
MOST_PASSES = 100
NEXT_STEP = "Judge which findings the model should not rely on. Give the pairs of each to cc.audit, or to cc.repair."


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
    """Find what a model relies on, with no suspect named.

    Args:
        model: A module, a `Subject`, or any predictor. It is left as it was found.
        inputs: Texts, images or a table, in any form that `Examples` takes.
        label: Each input's task label, or a frame's column of them. It adds what a cue does where it misleads.
        seed: Sets the split and every change.
        group: An id shared by inputs that are not independent, or a frame's column of them.
        changes: Your own suspects by name, each a change as `make_pairs` takes it.
        skip: The stock suspects to leave out, by name, or `"stock"` or `"mined"` for all of those.
        budget: The most work, in plain passes over the inputs. By default one pass and 25,000 changed inputs.
        threshold: The operating point that you deploy, as in `audit`.
        top: In place of `threshold`, as in `audit`.
        margins: The smallest effects that count as use.

    Returns:
        The ranked `findings`, every suspect's verdict, and what was not tried.

    Raises:
        InputError: If the rows are too few, nothing can be tried on such inputs, or the model fails on them.

    Examples:
        >>> found = cc.screen(model, inputs)
        >>> cc.audit(model, found.findings[0].pairs).verdict.value
        'used'
    """
    options = AuditOptions.of(seed=seed, threshold=threshold, top=top, margins=margins)
    given = given_rows(inputs, label, group)
    return run_screen(as_subject(model, or_predictor=True), given, options, changes or {}, skip, budget)


def run_screen(
    subject: Subject,
    given: Given,
    options: AuditOptions,
    changes: Mapping[str, Any],
    skip: str | Collection[str],
    budget: float | None,
    elsewhere: Elsewhere | None = None,
) -> Screen:
    if not isinstance(changes, Mapping):
        raise InputError("changes needs a name for each. Pass a dict, such as {'gender': cc.WordSwap({'he': 'she'})}.")
    skipped = {skip} if isinstance(skip, str) else set(skip)

    # 1. Run the rows once, and set some apart to propose suspects.
    taken = as_taken(subject.interface, given.inputs)
    pool = _pool(subject, replace(given, inputs=taken), options, budget, elsewhere)
    try:
        # 2. Take the stock changes for this kind of input, mine others on the rows set apart, and add the user's.
        table = pool.inputs.as_table() if _is_a_table(pool) else None
        proposals = own_changes(pool, table, changes) + _ours(pool, table, skipped, taken=changes.keys())
        if not proposals.changes:
            raise InputError(
                "There is nothing to try. Our suspects are for single texts, images and tables, unless you skip them. "
                "Add your own, with changes= (--function)."
            )

        # 3. Test each on the other rows, under the audit's own rule.
        tested, failed = confirm(pool, proposals.changes, options.margins)

        # 4. Rank what the user's own rows hang on first.
        suspects = ranked(pool, tested)
    finally:
        pool.ask.close()

    notes = list(dict.fromkeys([*given.notes, *taken.notes]))
    if len(pool.first) < len(given.inputs):
        notes.append(f"A random {len(pool.first):,} of the {len(given.inputs):,} rows were screened.")
    if pool.is_noisy:
        notes.append("The model gives different outputs for the same input, so a second call was each pair's placebo.")
    if cut := truncated_rows(subject, pool.inputs):
        notes.append(f"{cut:,} row(s) were truncated, so the model did not read all of their text.")
    return Screen(
        model=subject.name,
        suspects=suspects,
        not_tried=failed | proposals.not_tried,
        rows=len(pool.first),
        mining_rows=len(pool.mining),
        passes=pool.ask.rows_run / len(given.inputs),
        decides=pool.outputs.decides,
        margins=options.margins,
        threshold=options.threshold,
        top=options.top,
        seed=options.seed,
        notes=notes,
        next_step=NEXT_STEP,
    )


def _pool(
    subject: Subject, given: Given, options: AuditOptions, budget: float | None, elsewhere: Elsewhere | None
) -> Pool:
    if len(given.inputs) < FEWEST_ROWS:
        raise InputError(
            f"There are {len(given.inputs)} inputs. A screen needs {FEWEST_ROWS}, and does best with 2,000."
        )
    if budget is not None and not (isinstance(budget, Real) and 0 < budget < math.inf):
        raise InputError(f"budget is {budget!r}. Give a number of passes over the inputs, such as 10.")
    allowed = math.inf if budget is None else int(budget * len(given.inputs))
    taken = given.inputs

    # Rows go by their content, so that shuffling a file changes nothing.
    content = codes(np.array(taken.digests()))
    rng = stream(options.seed, "screen")
    rows = rng.permutation(np.argsort(content, kind="stable"))[: int(min(MOST_ROWS, max(allowed / 2, FEWEST_ROWS)))]
    inputs = taken.take(rows)
    with progress.stage("Running the model"):
        try:
            first, outputs = first_pass(subject, inputs, options.operating_point)
            is_noisy = second_call(subject, inputs, first) is not None
        except NoisyModelError:
            first, outputs = first_pass(as_noisy(subject), inputs, options.operating_point)
            is_noisy = True
    if is_noisy:
        subject, elsewhere = as_noisy(subject), None
    if not np.ptp(first.scores, axis=0).any():
        raise InputError("The model gives the same output for every input, so nothing can be seen to move it.")
    each_row = np.arange(len(rows))
    group = codes(given.group.codes[rows]) if given.group else each_row
    units = independent_units(inputs, each_row, group, first.scores)
    # A table of a few categories has few distinct rows. Those can still show use, and a clearance counts them once.
    group = resampled_groups(units, group, each_row, 0 * each_row) if inputs.as_table() is not None else units
    is_mining = _set_apart(group, rng)
    default = len(rows) + min(ROWS_FOR_CHANGES, MOST_PASSES * len(rows))
    return Pool(
        inputs=inputs,
        first=first,
        outputs=outputs,
        label=given.label and given.label.taken(rows),
        group=group,
        mining=np.flatnonzero(is_mining),
        confirming=np.flatnonzero(~is_mining),
        ask=Asker(subject, inputs, first, elsewhere),
        budget=default if budget is None else int(allowed),
        seed=options.seed,
    )


def _set_apart(group: Indices, rng: np.random.Generator) -> Any:
    count = group.max() + 1
    if count < 4:
        raise InputError(f"The rows make only {count} independent group(s). Add rows that differ, or use finer groups.")
    return rng.permutation(count)[group] < MINING_SHARE * count


def _is_a_table(pool: Pool) -> bool:
    """Whole numbers that a language model takes are tokens."""
    inputs = pool.inputs
    interface = pool.ask.subject.interface
    are_tokens = inputs.kind == "tensor" and interface.reads_text() and not interface.preprocess
    return inputs.kind == "table" or (inputs.table(pool.mining[:2]) is not None and not are_tokens)


def _ours(pool: Pool, table: Table | None, skipped: set[str], taken: Collection[str]) -> Proposals:
    """A suspect of the user's replaces one of ours with the same name."""
    stock = Proposals()
    form = Pixels.of(pool.inputs)
    if pool.inputs.kind == "text":
        stock = texts.stock_for_texts(pool)
    elif form is not None:
        stock = images.stock_for_images(pool, form)
    elif table is not None:
        stock = columns.stock_for_a_table(pool, table)
    known: Sequence[str] = ["stock", "mined", *(change.name for change in stock.changes), *stock.not_tried]
    for name in sorted(skipped - set(known)):
        raise InputError(f"There is no suspect {name!r} to skip. {suggestion(name, known)}")
    found = Proposals(not_tried=stock.not_tried | dict.fromkeys(sorted(skipped), "you left it out"))
    if "stock" not in skipped:
        found.changes = [change for change in stock.changes if change.name not in {*skipped, *taken}]

    mined = Proposals()
    if "mined" not in skipped and pool.inputs.kind == "text":
        mined = mined_phrases(pool)
    elif "mined" not in skipped and form is not None:
        mined = mined_places(pool, form)
    return found + mined
