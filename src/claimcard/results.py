"""Reading a saved result of any kind but a card."""

from os import PathLike
from pathlib import Path
from typing import Any

from claimcard.abstraction.records import AlignmentSearch, InterchangeAccuracy
from claimcard.card.findings import Profile
from claimcard.card.repairs import Repair
from claimcard.card.screens import Screen
from claimcard.core.errors import InputError, listing
from claimcard.core.files import is_file, is_folder
from claimcard.core.record import read_record
from claimcard.gate.comparing import Difference
from claimcard.geometry.decoding import Decoding
from claimcard.geometry.records import LayerMap, Measures, View
from claimcard.patching.records import Scan
from claimcard.readout import results as readout
from claimcard.report.result import Result
from claimcard.sae.records import FeatureRanking
from claimcard.steering.records import SteeringSweep

RESULTS: tuple[type[Result], ...] = (
    InterchangeAccuracy,
    AlignmentSearch,
    Scan,
    FeatureRanking,
    SteeringSweep,
    Measures,
    View,
    LayerMap,
    Decoding,
    Screen,
    Repair,
    Profile,
    Difference,
    readout.LeaveOneOut,
    readout.Orthogonality,
    readout.Measurement,
    readout.Intervention,
    readout.ContextAgreement,
    readout.Hierarchy,
)
KINDS: dict[str, type[Result]] = {result.model_fields["kind"].default: result for result in RESULTS}


def load_result(path: str | PathLike[str]) -> Any:
    """Read a saved result, such as a scan. For a card, use `load`.

    Args:
        path: The folder that was given to the result's `save`, or the JSON file there, such as `scan.json`.

    Returns:
        The result, of the class that it was saved from.

    Raises:
        InputError: If the path holds no result or several, or the file is damaged or comes from a later release.

    Examples:
        >>> found = cc.linear_probe(inputs, scanner)
        >>> found.save("out")
        >>> cc.load_result("out/decoding.json").decodable
        True
    """
    remedy = "Pass the folder that a scan, search, sweep, view or comparison was saved in, or its JSON file."
    file = _only_result_in(Path(path), remedy) if is_folder(Path(path)) else Path(path)

    def kind(content: dict[str, Any]) -> type[Result]:
        if not isinstance(name := content.get("kind"), str) or name not in KINDS:
            raise InputError(f"{str(file)!r} holds no result that this release knows. {remedy}")
        return KINDS[name]

    return read_record(file, "result", None, kind, remedy)


def _only_result_in(folder: Path, remedy: str) -> Path:
    names = [f"{kind}.json" for kind in KINDS if is_file(folder / f"{kind}.json")]
    if len(names) > 1:
        raise InputError(
            f"The folder {str(folder)!r} holds several results: {listing(names)}. Pass one of those files."
        )
    if not names and is_file(folder / "card.json"):
        raise InputError(f"The folder {str(folder)!r} holds an audit's card. Read it with claimcard.load.")
    if not names:
        raise InputError(f"The folder {str(folder)!r} holds no result. {remedy}")
    return folder / names[0]
