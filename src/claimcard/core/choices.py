"""The names that options take, where the code behind them needs torch. A command checks them before importing it."""

from collections.abc import Collection

from claimcard.core.errors import InputError, listing

# Each short name, with torch's own names for the same type.
DTYPE_NAMES = {
    "fp32": ("float32", "float"),
    "fp64": ("float64", "double"),
    "bf16": ("bfloat16",),
    "fp16": ("float16", "half"),
}
ENGINES = ("auto", "plain")
CANDIDATE_SOURCES = ("mean_shift", "leace", "probe", "pca", "neurons", "heads", "features", "das")
FEWEST_CONTROLS = 19
SCANS = ("positions", "heads", "mlps")
PROJECTIONS = ("pca", "tsne", "umap")
MEASURES = ("cka", "rbf_cka", "svcca", "pwcca", "procrustes", "rsa", "overlap")
CALIBRATION_PARTS = (
    "paired",
    "unpaired",
    "assumptions",
    "margin",
    "harm",
    "limits",
    "noisy",
    "needed",
    "regressors",
    "unnamed",
    "coverage",
    "ladder",
    "default",
    "noise",
    "power",
    "sweeps",
)


def names_a_function(source: str) -> bool:
    """Whether a model is named as `file.py:function`."""
    return source.endswith(".py") or source.rpartition(":")[0].endswith(".py")


def names_activations(source: str) -> bool:
    return source.lower().endswith((".npy", ".npz", ".safetensors"))


def check_name(what: str, name: str | None, known: Collection[str], others: str = "") -> None:
    if name is not None and name not in known:
        raise InputError(f"Unknown {what} {name!r}. Use one of {listing(known, most=len(known))}{others}.")
