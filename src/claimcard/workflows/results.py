"""Load a saved result of any kind other than a card."""

from os import PathLike
from pathlib import Path
from typing import Any

from claimcard.core.errors import InputError, listing
from claimcard.core.files import is_file, is_folder
from claimcard.core.record import read_record
from claimcard.evidence.card.findings import Profile
from claimcard.evidence.probes import Decoding
from claimcard.mechanism.patching.result import Scan
from claimcard.mechanism.sae.result import FeatureRanking
from claimcard.report.result import Result
from claimcard.research.abstraction.results import AlignmentSearch, InterchangeAccuracy
from claimcard.research.circuits.result import Circuit
from claimcard.research.geometry.results import LayerMap, Measures, View
from claimcard.research.readout import results
from claimcard.research.steering.result import SteeringSweep
from claimcard.workflows.diff.procedure import Difference
from claimcard.workflows.monitor.result import Monitor
from claimcard.workflows.repair.result import Repair
from claimcard.workflows.screen.result import Screen

RESULTS: tuple[type[Result], ...] = (
    InterchangeAccuracy,
    AlignmentSearch,
    Scan,
    Circuit,
    FeatureRanking,
    SteeringSweep,
    Measures,
    View,
    LayerMap,
    Decoding,
    Screen,
    Repair,
    Monitor,
    Profile,
    Difference,
    results.LeaveOneOut,
    results.Orthogonality,
    results.Measurement,
    results.Intervention,
    results.ContextAgreement,
    results.Hierarchy,
)
KINDS: dict[str, type[Result]] = {result.model_fields["kind"].default: result for result in RESULTS}


def load_result(path: str | PathLike[str]) -> Any:
    """Read a saved result, such as a scan. For a card, use `load`.

    Args:
        path: The folder passed to the result's `save`, or the JSON file in it, such as `scan.json`.

    Returns:
        The result, of the class that it was saved from.

    Raises:
        InputError: If the path does not contain exactly one result, or the file is damaged or from a later release.

    Examples:
        >>> found = cc.linear_probe(inputs, scanner)
        >>> found.save("out")
        >>> cc.load_result("out/decoding.json").decodable
        True
    """
    remedy = "Pass the folder that a scan, search, sweep, view or comparison was saved in, or its JSON file."
    file = _only_result_in(Path(path), remedy) if is_folder(Path(path)) else Path(path)

    def result_class(content: dict[str, Any]) -> type[Result]:
        if not isinstance(name := content.get("kind"), str) or name not in KINDS:
            raise InputError(f"{str(file)!r} holds no result of a kind that this release supports. {remedy}")
        return KINDS[name]

    return read_record(file, "result", None, result_class, remedy)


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
