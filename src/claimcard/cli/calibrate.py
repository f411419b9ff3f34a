"""`claimcard calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from claimcard.cli import options

PARTS = "paired, unpaired, assumptions, margin, regressors, unnamed, coverage, ladder, power or sweeps"


def calibrate(
    runs: Annotated[int, Option(min=1, metavar="N", help="Runs of each planted kind. The docs' tables use 96.")] = 12,
    part: Annotated[list[str] | None, Option(metavar="NAME", help=f"Only this: {PARTS}. Repeat it.")] = None,
    jobs: Annotated[int, Option(min=1, metavar="N", help="Processes to run in.")] = 1,
    ray: options.Ray = None,
    seed: options.Seed = 0,
    out: Annotated[Path, Option(metavar="DIR", help="Where the tables and figures go.")] = Path(
        "claimcard-calibration"
    ),
) -> None:
    """Measure how often the audit is wrong, on models whose truth is known."""
    import json

    from claimcard.core.files import check_writable, write_files
    from claimcard.report import markdown, terminal
    from claimcard.report.style import encoded
    from claimcard.worlds.calibration import curves, suite, summary

    check_writable(out)
    results = suite.calibrate(runs, part or suite.PARTS, seed, jobs, ray)
    tables = list(summary.tables(results))
    files = {
        "calibration.json": json.dumps({"format": suite.FORMAT, "runs": runs, "seed": seed, "rows": results}).encode(),
        "calibration.md": "\n".join(f"{title}.\n\n{markdown.table(table)}" for title, table in tables).encode(),
    }
    for name, draw in (("power", curves.power_figure), ("sweeps", curves.sweeps_figure)):
        if name in results:
            files[f"{name}.png"] = encoded(draw(results[name]), "png")
    write_files(out, files)
    console = terminal.console()
    for title, table in tables:
        console.print(terminal.plain(title, "bold"), terminal.grid(table), "")
    console.print(terminal.plain(f"Saved {', '.join(files)} in {out}."), soft_wrap=True)
