"""What a repair did, and whether it is certified, as plain data."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, model_validator

from claimcard.core.errors import OutputError
from claimcard.core.files import content_of
from claimcard.core.output_folder import Kind, OutputFolder, has_keys, is_not_newer, report_files, written_suite
from claimcard.core.record import Record
from claimcard.evidence.card.card import AUDIT, ClaimCard
from claimcard.evidence.card.first_page import definitions, sample_size
from claimcard.evidence.measurements import CLEARED, RULE, Verdict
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
)
from claimcard.report.figures import BLUE, GREY, VERMILION, drawing
from claimcard.report.result import Result
from claimcard.workflows.gate.export import kept_pairs
from claimcard.workflows.screen.result import ShownPair, shown_pair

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


def _recognised(folder: Path) -> Iterator[str]:
    """Without a manifest, a model's file counts only if it has a usual name and is no newer than its certificate."""
    yield from report_files(folder, "repair")
    yield from written_suite(folder, SUITE_COMMENT, "repair.json")
    loader = folder / LOADER
    if content_of(loader).startswith(LOADER_DOCSTRING.encode()) and is_not_newer(loader, folder / "repair.json"):
        yield LOADER
    certificate = folder / MODEL / CERTIFICATE
    for path in (folder / MODEL).iterdir() if has_keys(certificate, "certified", "weights") else ():
        if _SAVED_BY_TRANSFORMERS.fullmatch(path.name) and is_not_newer(path, certificate):
            yield f"{MODEL}/{path.name}"


REPAIR = Kind("repair", ("repair.json", "repair.html", f"{MODEL}/"), _recognised, kept_pairs, part=AUDIT)


class Condition(Record):
    """One condition of a certificate. One that could not be tested has not passed."""

    name: str
    passed: bool
    summary: str
    remedy: str = ""


class Attempt(Record):
    """One repair that was tried, on the validation groups.

    Attributes:
        layers: Those whose weights it changes.
        size: How many free numbers the change has.
        remaining: The concept's effect, as a multiple of the margin that it comes nearest to.
        task: The accuracy, or without labels the agreement with the original, or a regressor's explained variance.
        loss: The same on a smooth scale, where lower is better.
        is_sound: Whether it seems to keep the task and the guards.
    """

    name: str
    method: Literal["none", "erase", "tune"]
    layers: list[str]
    rank: int
    size: int
    remaining: float
    task: float
    loss: float
    is_sound: bool


class Cards(Record):
    """One concept's audits of the original and the repaired model, on the same test groups."""

    before: ClaimCard
    after: ClaimCard


class Repair(Result):
    """A repaired model, and its certificate.

    Attributes:
        model: The best attempt, whether or not it is certified: a module of the original's class, with no hooks.
            None once it has been read back from a file.
        certified: Whether every one of the `conditions` holds, on groups that neither fitting nor choosing saw.
        reason: The same in a sentence or two, with what would help.
        before, after: The audits of the first concept. `concepts` has each one's, and `guards` each guard's.
        attempts, chosen: Every repair that was tried, and the name of the one that `model` has.
        grew: Without guards, the stock suspects that the model relies on more than it did.
        parts: How many groups fitted, chose and certified.
    """

    format: int = 2
    kind: Literal["repair"] = "repair"
    certified: bool
    reason: str
    conditions: list[Condition]
    concepts: list[Cards]
    guards: list[Cards]
    attempts: list[Attempt]
    chosen: str
    task_measure: str
    grew: list[str]
    examples: list[ShownPair]
    parts: tuple[int, ...]
    notes: list[str]
    model: Any = Field(default=None, exclude=True, repr=False)
    exporter: Callable[[OutputFolder, "Repair"], None] | None = Field(default=None, exclude=True, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        """Format 1 differs only in the format of its cards, which migrate themselves."""
        return stored | {"format": 2} if isinstance(stored, dict) and stored.get("format") == 1 else stored

    @property
    def before(self) -> ClaimCard:
        return self.concepts[0].before

    @property
    def after(self) -> ClaimCard:
        return self.concepts[0].after

    def __eq__(self, other: object) -> bool:
        return self.model_dump() == other.model_dump() if isinstance(other, Repair) else NotImplemented

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model, the report, both cards and a suite for regression tests: all of them, or none.

        Args:
            folder: Where they go. Its `model` loads without claimcard, and has a `certificate.json` that says whether
                it is certified.

        Raises:
            InputError: If the folder cannot be written to, another run is writing to it, a file of yours is in the
                way, or its `model` is the one that was repaired.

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
            return  # The folder holds this very repair, and its cards have more beside them than were read back.
        elif f"{MODEL}/{CERTIFICATE}" in folder.recorded:
            raise OutputError(
                f"{str(folder.path / MODEL)!r} is another repair's model, and a repair that was read from a file has "
                "no weights to put in its place. Save to another folder."
            )
        self.before._stage(folder.part("before"))
        self.after._stage(folder.part("after"))

    def _document(self) -> Document:
        return _repair_document(self)


# MERGED: The report of a repair, with its certificate.


MEMBERS = ("One version", "The other")
MARKS = {
    "none": ("s", GREY, "the original"),
    "erase": ("o", BLUE, "erasures"),
    "tune": ("^", VERMILION, "fine-tunings"),
}
CAPTION = (
    "Each point is a repair, on the validation groups. A good one lies high, and left of the dashed line. These "
    "results chose the repair, so they are optimistic: the certificate rests on separate test groups."
)


def _repair_document(found: Repair) -> Document:
    conditions = [[each.name, "yes" if each.passed else "no", each.summary] for each in found.conditions]
    tried = []
    for each in found.attempts:
        mark = "chosen" if each.name == found.chosen else ""
        tried.append([each.name, mark, f"{each.remaining:.2f}", f"{each.task:z.1%}"])
    table = Table(["Repair", "", "Effect ÷ margin", found.task_measure.capitalize()], tried, 2)
    examples = [Example("", shown_pair(pair, MEMBERS)) for pair in found.examples]
    blocks = [
        Section(
            "The evidence",
            [found.reason, Table(["Condition", "Holds", "Evidence"], conditions, 3), Bullets(found.notes)],
        ),
        Section("Repairs tried", [Chart("trade-off", partial(_figure, found), CAPTION), table]),
        Section("The test pairs on which the original model differed most", examples),
    ]
    status = "certified" if found.certified else "not certified"
    return Document(f"Repair of {found.before.boundary.model}: {status}", blocks, _first_page(found, status))


def _first_page(found: Repair, status: str) -> FirstPage:
    fitted, chose, certified = found.parts
    after = found.after
    concepts = listed([repr(each.after.concept) for each in found.concepts])
    failed = [each for each in found.conditions if not each.passed]
    compared = []
    for each in (*found.concepts, *found.guards):
        compared.append([clipped(each.after.concept, CELL_WIDTH), _state(each.before), _state(each.after)])
    counts = []
    for card in (each.after for each in found.concepts):
        if card.rule == RULE and card.verdict in (*CLEARED, Verdict.CONFIDENCE_ONLY):
            counts += [f"After the repair, {card.concept!r} is cleared.", *clearance(card)]
    warnings = [f"The model now relies more on {'; '.join(found.grew)}."] if found.grew else []
    if after.rule != RULE:
        warnings.append(f"This certificate used an earlier rule ({after.rule!r}). Audit again to confirm it.")
    outcome = f"fails {len(failed)} of its {len(found.conditions)} conditions" if failed else "meets every condition"
    keep = "Repeat this audit on every later version of the model."
    keep = f"Review the warning before you release the repaired model. {keep}" if warnings else keep
    return FirstPage(
        label=capitalised(status),
        tone="good" if found.certified else "bad",
        headline=f"{capitalised(status)}: the repair of {concepts} {outcome}.",
        answer=[each.summary for each in failed or found.conditions],
        definitions=definitions(after.margins, has_flips=after.decisions is not None),
        warnings=warnings,
        question=[f"Has the model stopped using {concepts}, without losing accuracy or gaining another shortcut?"],
        findings_title="Before and after",
        findings=counts,
        tables=[Table(["Attribute", "Before", "After"], compared, 3)],
        examples=[Example("", shown_pair(pair, MEMBERS, is_short=True)) for pair in found.examples[:1]],
        to_do=list(dict.fromkeys(each.remedy for each in failed)) if failed else [keep],
        not_tested=[
            f"Changes of {concepts} other than those in these pairs, and inputs unlike theirs.",
            "Whether the attribute can still be read from the model's activations.",
            "Whether the model has other shortcuts.",
        ],
        facts={
            "Model": f"{clipped(found.before.boundary.model, 70)}, repaired (ID {after.boundary.weights}).",
            "Data": f"{fitted:,} groups fitted the repair, {chose:,} chose it, and {certified:,} others tested it "
            f"({sample_size(after)}).",
        },
        notes=len(found.notes),
    )


def _state(card: ClaimCard) -> str:
    if card.decisions is None:
        return f"{card.verdict.value}: output change {card.input_effect.r:.2f} standard deviations"
    return f"{card.verdict.value}: flip rate {card.decisions.share:.1%}"


def _figure(found: Repair) -> "Figure":
    with drawing(6.4, 3.6) as figure:
        axes = figure.subplots()
        for method, (marker, colour, label) in MARKS.items():
            points = [(max(each.remaining, 0.01), 100 * each.task) for each in found.attempts if each.method == method]
            if points:
                axes.plot(*zip(*points, strict=True), marker, color=colour, label=label)
        (chosen,) = [each for each in found.attempts if each.name == found.chosen]
        axes.plot(max(chosen.remaining, 0.01), 100 * chosen.task, "o", mfc="none", mec="black", ms=14, label="chosen")
        axes.axvline(1, color=GREY, linestyle="--")
        axes.set(
            xscale="log", xlabel="The concept's effect, in margins", ylabel=f"{found.task_measure.capitalize()}, %"
        )
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.margins(0.08)
        figure.legend(loc="outside lower center", ncols=4)
    return figure
