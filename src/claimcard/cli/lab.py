"""`claimcard lab`."""

from claimcard.cli import options

ROWS = {
    "target_probe": ("Probe accuracy: target", ".1%"),
    "nuisance_probe": ("Probe accuracy: nuisance", ".1%"),
    "shuffled_probe": ("Probe accuracy: shuffled labels", ".1%"),
    "target_change": ("Target removed: mean |Δp|", ".3f"),
    "target_flips": ("Target removed: flips", ".1%"),
    "nuisance_change": ("Nuisance removed: mean |Δp|", ".3f"),
    "nuisance_flips": ("Nuisance removed: flips", ".1%"),
    "random_median": ("Random directions: median |Δp|", ".3f"),
    "random_95th": ("Random directions: 95th percentile", ".3f"),
}


def lab(seed: options.Seed = 0) -> None:
    """Run a toy experiment on decodability versus use. Two models encode a nuisance feature, and only one uses it."""
    from claimcard.calibration.lab import REGIMES, run_lab
    from claimcard.report import terminal
    from claimcard.report.document import Table

    console = terminal.console()
    for regime in REGIMES:
        result = run_lab(regime, seed)
        title = f"{regime.name}: the nuisance equals the target in {regime.agreement:.0%} of the head's training data"
        console.print(terminal.plain(title, "bold"), f"Accuracy: {result.accuracy:.1%}\n", sep="\n")
        rows = [
            [title, *(format(getattr(layer, name), spec) for layer in result.layers.values())]
            for name, (title, spec) in ROWS.items()
        ]
        console.print(terminal.grid(Table(["", *result.layers], rows)))
        console.print(
            "\nRotating layer 2, with the inverse rotation in the head, changes no logit by more than "
            f"{result.rotation_error:.1e}.\n"
        )
    console.print(
        "Probes decode the nuisance equally well in both regimes, and only removing it distinguishes them. Removing a "
        "real shortcut can change the output less than the 95th percentile of random directions, so an audit decides "
        "by effect size."
    )
