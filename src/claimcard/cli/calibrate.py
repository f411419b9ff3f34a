"""`claimcard calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from claimcard.cli import options
from claimcard.cli.running import open_output_folder
from claimcard.core.constants import CALIBRATION_PARTS

PARTS = ", ".join(CALIBRATION_PARTS)
FIGURES = ("power", "sweeps")


def calibrate(
    context: Context,
    runs: Annotated[int, Option(min=1, metavar="N", help="The number of runs for each kind of test model.")] = 12,
    part: Annotated[list[str] | None, Option(metavar="NAME", help=f"Run only this part: {PARTS}. Repeatable.")] = None,
    jobs: Annotated[int, Option(min=1, metavar="N", help="The number of parallel processes.")] = 1,
    ray: options.Ray = None,
    seed: options.Seed = 0,
    out: Annotated[Path, Option(metavar="DIR", help="The output folder for the tables and figures.")] = Path(
        "claimcard-calibration"
    ),
) -> None:
    """Measure the audit's error rates. The test models have known ground truth."""
    import json

    from claimcard.core.constants import check_name
    from claimcard.core.output_folder import Kind
    from claimcard.core.workers import check_address

    for name in part or ():
        check_name("part", name, CALIBRATION_PARTS)
    check_address(ray)
    figures = [f"{name}.png" for name in FIGURES if name in (part or CALIBRATION_PARTS)]
    folder = open_output_folder(
        context, out, Kind("calibration", ("calibration.json", "calibration.md", *figures), _recognised_files)
    )

    from claimcard.calibration import suite, summary
    from claimcard.report import terminal
    from claimcard.report.figures import encoded
    from claimcard.report.markdown import markdown

    results = suite.calibrate(runs, part or suite.PARTS, seed, jobs, ray)
    document = summary.describe(results)
    files = {
        "calibration.json": json.dumps({"format": suite.FORMAT, "runs": runs, "seed": seed, "rows": results}).encode(),
        "calibration.md": markdown(document).encode(),
    }
    for name, draw in (("power", summary.power_figure), ("sweeps", summary.sweeps_figure)):
        if name in results:
            files[f"{name}.png"] = encoded(draw(results[name]), "png")
    folder.write(files)
    folder.publish()
    terminal.show(document)
    console = terminal.console()
    console.print(terminal.plain(f"Saved {', '.join(files)} in {out}."), soft_wrap=True)


def _recognised_files(folder: Path) -> list[str]:
    from claimcard.core.files import content_of
    from claimcard.core.saved_files import json_object

    stored = json_object(content_of(folder / "calibration.json"))
    if not stored.keys() >= {"format", "runs", "seed", "rows"}:
        return []
    return ["calibration.json", "calibration.md", *(f"{name}.png" for name in FIGURES if name in stored["rows"])]
