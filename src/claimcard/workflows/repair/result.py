"""The result of a repair, with its certificate and its report."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, model_validator

from claimcard.core.errors import OutputError
from claimcard.core.files import content_of
from claimcard.core.output_folder import Kind, OutputFolder
from claimcard.core.record import Record
from claimcard.core.saved_files import has_keys, is_not_newer, report_files, written_suite
from claimcard.evidence.card.card import AUDIT, ClaimCard
from claimcard.evidence.card.first_page import definitions, sample_size
from claimcard.evidence.measurements import PASSING, RULE
from claimcard.evidence.verdict.sentences import clearance
from claimcard.report.document import (
    CELL_WIDTH,
    Bullets,
    Chart,
    Document,
    Example,
    FirstPage,
    Section,
    Table,
    capitalised,
    clipped,
    listed,
    optional,
)
from claimcard.report.figures import BLUE, GREY, VERMILION, drawing
from claimcard.report.result import Result
from claimcard.workflows.gate.export import pairs_to_preserve
from claimcard.workflows.screen.shown_pairs import ShownPair, pair_versions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MODEL, CERTIFICATE, LOADER = "model", "certificate.json", "repaired.py"
SUITE_COMMENT = "The test pairs of a repair. Run this suite on every later version of the model."
LOADER_DOCSTRING = '"""The original model, with the repaired weights."""'
_SAVED_BY_TRANSFORMERS = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(generation_|tokenizer_|(video_)?(pre)?processor_)?config\.json"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.(json|model)|vocab\.(json|txt)|merges\.txt|chat_template\.(jinja|json)"
    r"|(special_tokens_map|added_tokens|certificate)\.json"
)
MAX_NOT_COVERED = 3
MEMBERS = ("One version", "The other")
MARKERS = {
    "none": ("s", GREY, "the original"),
    "erase": ("o", BLUE, "erasures"),
    "tune": ("^", VERMILION, "fine-tunings"),
}
CAPTION = (
    "Each point is a repair, on the validation groups. A good one is high up and left of the dashed line. These "
    "results were used to select the repair, so they are optimistic. The certificate uses separate test groups."
)


def _recognised_files(folder: Path) -> Iterator[str]:
    """List a repair's files in a folder that has no manifest.

    A model file counts only if it has a standard name and is no newer than the certificate.
    """
    yield from report_files(folder, "repair")
    yield from written_suite(folder, SUITE_COMMENT, "repair.json")
    loader = folder / LOADER
    if content_of(loader).startswith(LOADER_DOCSTRING.encode()) and is_not_newer(loader, folder / "repair.json"):
        yield LOADER
    certificate = folder / MODEL / CERTIFICATE
    for path in (folder / MODEL).iterdir() if has_keys(certificate, "certified", "weights") else ():
        if _SAVED_BY_TRANSFORMERS.fullmatch(path.name) and is_not_newer(path, certificate):
            yield f"{MODEL}/{path.name}"


REPAIR = Kind("repair", ("repair.json", "repair.html", f"{MODEL}/"), _recognised_files, pairs_to_preserve, part=AUDIT)


class Condition(Record):
    """One condition of a certificate. A condition that could not be tested has not passed."""

    name: str
    passed: bool
    summary: str
    remedy: str = ""


class Attempt(Record):
    """One candidate repair, evaluated on the validation groups.

    Attributes:
        layers: The layers whose weights it changes.
        size: The number of free parameters in the change.
        remaining: The concept's remaining effect divided by the margin, for the measure on which that ratio is largest.
        transfer: For a swap of words, the same ratio for the scores alone, in other contexts than those of the pairs.
        task: The accuracy, the agreement with the original if there are no labels, or a regressor's explained variance.
        loss: A smooth version of `task`, where lower is better.
        largest_loss: The largest loss of `task` in any class or named group that the test is expected to allow for.
        is_sound: Whether it appears to preserve the task and the guards.
    """

    name: str
    method: Literal["none", "erase", "tune"]
    layers: list[str]
    rank: int
    size: int
    remaining: float
    transfer: float | None = None
    task: float
    loss: float
    largest_loss: float | None = None
    is_sound: bool


class Cards(Record):
    """One concept's audits of the original and the repaired model, on the same test groups."""

    before: ClaimCard
    after: ClaimCard


class Repair(Result):
    """A repaired model, and its certificate.

    Attributes:
        model: The best attempt, whether or not it is certified: a module of the original's class, with no hooks.
            None for a result that was loaded from a file.
        subject: That model with the original's tokenizer and settings, for `audit` and `screen`.
        test_pairs: Each concept's test pairs, for auditing later versions of the model.
        certified: Whether all the `conditions` hold, on groups that were used for neither fitting nor selection.
        reason: A short explanation of the outcome, with remedies for any failed condition.
        covers, not_covered: What the conditions test, and what they leave out.
        before, after: The audits of the first concept. `concepts` has those of every concept, and `guards` those of
            every guard.
        attempts, chosen: Every repair that was tried, and the name of the one that was applied to `model`.
        grew: The features that the model was shown to rely on more after the repair, other than those of the task.
        parts: The numbers of fitting, validation and test groups.
    """

    format: int = 3
    kind: Literal["repair"] = "repair"
    certified: bool
    reason: str
    conditions: list[Condition]
    covers: list[str]
    not_covered: list[str]
    concepts: list[Cards]
    guards: list[Cards]
    attempts: list[Attempt]
    chosen: str
    task_measure: str
    grew: list[str]
    examples: list[ShownPair]
    parts: tuple[int, ...]
    notes: list[str]
    subject: Any = Field(default=None, exclude=True, repr=False)
    test_pairs: Any = Field(default=(), exclude=True, repr=False)
    exporter: Callable[[OutputFolder, "Repair"], None] | None = Field(default=None, exclude=True, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        """Formats 1 and 2 state no coverage. Their cards migrate themselves."""
        is_old = isinstance(stored, dict) and stored.get("format") in (1, 2)
        return stored | {"format": 3, "covers": [], "not_covered": []} if is_old else stored

    @property
    def model(self) -> Any:
        return self.subject and self.subject.module

    @property
    def before(self) -> ClaimCard:
        return self.concepts[0].before

    @property
    def after(self) -> ClaimCard:
        return self.concepts[0].after

    def __eq__(self, other: object) -> bool:
        return self.model_dump() == other.model_dump() if isinstance(other, Repair) else NotImplemented

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model, the report, both cards and a regression suite, atomically.

        Args:
            folder: The output folder. Its `model` subfolder loads without claimcard, and has a `certificate.json`
                that says whether the repair is certified.

        Raises:
            InputError: If the folder cannot be written to, another run is writing to it, one of your files would be
                overwritten, or its `model` is the one that was repaired.

        Examples:
            >>> cc.repair(model, examples, steps=20).save("repaired")
            >>> from safetensors.torch import load_file
            >>> load_file("repaired/model/model.safetensors").keys() == model.state_dict().keys()
            True
        """
        super().save(folder)

    def _folder_kind(self) -> Kind:
        return REPAIR

    def _stage(self, folder: OutputFolder) -> None:
        super()._stage(folder)
        if self.exporter:
            folder.extends = False
            self.exporter(folder, self)
        elif folder.extends:
            return  # The folder already holds this repair, with files beside its cards that were not loaded.
        elif f"{MODEL}/{CERTIFICATE}" in folder.recorded:
            raise OutputError(
                f"{str(folder.path / MODEL)!r} is another repair's model, and a repair that was loaded from a file "
                "has no weights to replace it with. Save to another folder."
            )
        self.before._stage(folder.part("before"))
        self.after._stage(folder.part("after"))

    def _document(self) -> Document:
        return _repair_document(self)


def _repair_document(repair: Repair) -> Document:
    conditions = [[each.name, "yes" if each.passed else "no", each.summary] for each in repair.conditions]
    has_transfer = any(each.transfer is not None for each in repair.attempts)
    tried = []
    for each in repair.attempts:
        mark = "chosen" if each.name == repair.chosen else ""
        effects = [f"{each.remaining:.2f}", *[optional(each.transfer)] * has_transfer]
        tried.append([each.name, mark, *effects, f"{each.task:z.1%}", optional(each.largest_loss, "z.1%")])
    effects = ["Effect ÷ margin", *["In other contexts"] * has_transfer]
    table = Table(["Repair", "", *effects, repair.task_measure.capitalize(), "Largest loss"], tried, 2)
    examples = [Example("", pair_versions(pair, MEMBERS)) for pair in repair.examples]
    blocks = [
        Section("The evidence", [Table(["Condition", "Holds", "Evidence"], conditions, 3), Bullets(repair.notes)]),
        Section("What the conditions cover", [Bullets(repair.covers)]),
        Section("What they do not cover", [Bullets(repair.not_covered)]),
        Section("Repairs tried", [Chart("trade-off", partial(_trade_off_figure, repair), CAPTION), table]),
        Section("The test pairs on which the original model differed most", examples),
    ]
    status = "certified" if repair.certified else "not certified"
    return Document(f"Repair of {repair.before.boundary.model}: {status}", blocks, _first_page(repair, status))


def _first_page(repair: Repair, status: str) -> FirstPage:
    fit_groups, validation_groups, test_groups = repair.parts
    after = repair.after
    concepts = listed([repr(each.after.concept) for each in repair.concepts])
    failed = [each for each in repair.conditions if not each.passed]
    rows = []
    for each in (*repair.concepts, *repair.guards):
        rows.append([clipped(each.after.concept, CELL_WIDTH), _verdict_cell(each.before), _verdict_cell(each.after)])
    clearances = []
    for card in (each.after for each in repair.concepts):
        if card.rule == RULE and card.verdict in PASSING:
            clearances += [f"After the repair, {card.concept!r} is cleared.", *clearance(card)]
    reported = [each for each in repair.grew if not any(each in condition.summary for condition in failed)]
    warnings = [f"Outside the certificate, the model now relies more on {listed(reported)}."] if reported else []
    if not repair.covers:
        warnings.append("This certificate did not test every class, named group and variant. Repair again to do so.")
    if after.rule != RULE:
        warnings.append(f"This certificate used an earlier rule ({after.rule!r}). Audit again to confirm it.")
    left_out = len(repair.not_covered) - MAX_NOT_COVERED
    more = [f"{left_out} more, listed in the evidence."] if left_out > 0 else []
    outcome = f"fails {len(failed)} of its {len(repair.conditions)} conditions" if failed else "meets every condition"
    next_step = "Repeat this audit on every later version of the model."
    next_step = f"Review the warning before you release the repaired model. {next_step}" if warnings else next_step
    return FirstPage(
        label=capitalised(status),
        tone="good" if repair.certified else "bad",
        headline=f"{capitalised(status)}: the repair of {concepts} {outcome}.",
        answer=[f"{each.name}: no. {each.summary}" for each in failed] or [each.summary for each in repair.conditions],
        definitions=definitions(after.margins, has_flips=after.decisions is not None),
        warnings=warnings,
        question=[f"Has the model stopped using {concepts}, without losing accuracy or gaining another shortcut?"],
        findings_title="Before and after",
        findings=clearances,
        tables=[Table(["Attribute", "Before", "After"], rows, 3)],
        examples=[Example("", pair_versions(pair, MEMBERS, is_short=True)) for pair in repair.examples[:1]],
        to_do=list(dict.fromkeys(each.remedy for each in failed)) if failed else [next_step],
        not_tested=[*repair.not_covered[:MAX_NOT_COVERED], *more] or ["Inputs unlike these, and other shortcuts."],
        facts={
            "Model": f"{clipped(repair.before.boundary.model, 70)}, repaired (ID {after.boundary.weights}).",
            "Data": f"{fit_groups:,} groups for fitting, {validation_groups:,} for validation and "
            f"{test_groups:,} for testing ({sample_size(after)}).",
        },
        notes=len(repair.notes),
    )


def _verdict_cell(card: ClaimCard) -> str:
    if card.decisions is None:
        return f"{card.verdict.value}: output change {card.input_effect.r:.2f} standard deviations"
    return f"{card.verdict.value}: flip rate {card.decisions.share:.1%}"


def _trade_off_figure(repair: Repair) -> "Figure":
    with drawing(6.4, 3.6) as figure:
        axes = figure.subplots()
        for method, (marker, colour, label) in MARKERS.items():
            points = [
                (max(attempt.remaining, 0.01), 100 * attempt.task)
                for attempt in repair.attempts
                if attempt.method == method
            ]
            if points:
                axes.plot(*zip(*points, strict=True), marker, color=colour, label=label)
        (chosen,) = [attempt for attempt in repair.attempts if attempt.name == repair.chosen]
        axes.plot(max(chosen.remaining, 0.01), 100 * chosen.task, "o", mfc="none", mec="black", ms=14, label="chosen")
        axes.axvline(1, color=GREY, linestyle="--")
        axes.set(xscale="log", xlabel="Effect of the concept ÷ margin", ylabel=f"{repair.task_measure.capitalize()}, %")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.margins(0.08)
        figure.legend(loc="outside lower center", ncols=4)
    return figure
