"""Every kind of result that is no card: its class, and how it is shown."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from claimcard.core.errors import InputError
from claimcard.core.record import read_record
from claimcard.core.result import FORMAT, Result
from claimcard.discovery import records as discovery
from claimcard.geometry import records as geometry
from claimcard.report import discovery_sheets, view_sheets
from claimcard.report.sheet import Sheet

SHEETS: dict[type[Result], Callable[[Any], Sheet]] = {
    discovery.InterchangeAccuracy: discovery_sheets.interchange,
    discovery.AlignmentSearch: discovery_sheets.alignment,
    discovery.Scan: discovery_sheets.scan,
    discovery.FeatureRanking: discovery_sheets.features,
    discovery.SteeringSweep: discovery_sheets.steering,
    geometry.Measures: view_sheets.measures,
    geometry.View: view_sheets.view,
    geometry.LayerMap: view_sheets.layer_map,
}


def sheet_of(result: Result) -> Sheet:
    return SHEETS[type(result)](result)


def load_result(path: str | PathLike[str]) -> Any:
    """Read the JSON file that a result's `save` wrote, such as `scan.json`. For a card, use `load`."""
    remedy = "Pass the JSON file that a scan, search, sweep, view or comparison saved."

    def kind(content: dict[str, Any]) -> type[Result]:
        for known in SHEETS:
            if known.model_fields["kind"].default == content.get("kind"):
                return known
        raise InputError(f"{str(path)!r} holds no result that this release knows. {remedy}")

    return read_record(Path(path), "result", FORMAT, kind, remedy)
