"""`claimcard sites`."""

from typing import Annotated

from typer import Option

from claimcard.cli import options


def sites(
    model: options.Model,
    every: Annotated[bool, Option("--all", help="List every possible site, not only the defaults.")] = False,
    shape: Annotated[
        str | None,
        Option(metavar="N,N,...", help="The shape of one input, such as 3,32,32, for a plain PyTorch module."),
    ] = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """List the sites where activations can be probed and edited. Their shapes are measured on a dummy input."""
    import claimcard as cc
    from claimcard.workflows.gate.jobs import check_model

    check_model(model)
    sizes = None if shape is None else shape.lower().replace("x", ",").split(",")
    if sizes and not all(size.strip().isdecimal() for size in sizes):
        raise cc.InputError(f"Cannot read the shape {shape!r}. Write sizes with commas, such as 3,32,32.")

    from claimcard.core.errors import ModelError
    from claimcard.network.default_sites import all_sites, default_sites
    from claimcard.network.inputs.validation import sample_inputs
    from claimcard.network.operations import open_session
    from claimcard.report import terminal
    from claimcard.report.document import Table

    subject = cc.Subject.load(model, revision=revision, trust_remote_code=trust_remote_code)
    try:
        inputs = sample_inputs(subject.interface, list(map(int, sizes)) if sizes else None)
        with open_session(subject, inputs) as session:
            listed = all_sites(session.trace) if every else default_sites(session)
            points = list(map(session.hook_point, listed))
    except ModelError as error:
        raise ModelError(f"{error} Give the shape of one input, such as --shape 3,32,32.") from error
    rows = []
    for point in points:
        rows.append([str(point.site), type(point.module_call.module).__name__, point.shape, str(point.width)])
    terminal.console().print(terminal.grid(Table(["Site", "Module", "Shape", "Features"], rows, left=3)))
