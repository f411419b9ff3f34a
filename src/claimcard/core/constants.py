"""The package version, valid option values and input size limits, with their checks.

Option values are listed here so that a command can validate them without importing PyTorch.
"""

from collections.abc import Collection

from claimcard.core.errors import InputError, listing

__version__ = "0.1.0"

# Each short name, with PyTorch's names for the same dtype.
DTYPE_NAMES = {
    "fp32": ("float32", "float"),
    "fp64": ("float64", "double"),
    "bf16": ("bfloat16",),
    "fp16": ("float16", "half"),
}
ENDPOINT_PREFIX, COLUMN_PREFIX = "openai:", "column:"  # Of a command's MODEL.
ENGINES = ("auto", "plain")
CANDIDATE_SOURCES = ("mean_shift", "leace", "probe", "pca", "neurons", "heads", "features", "das")
MIN_CONTROLS = 19
SCANS = ("positions", "heads", "mlps")
METRICS = ("logit_diff", "prob_diff", "kl", "log_prob")
EDITS = ("patch", "mean", "zero")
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

# Input limits. The maxima are far above realistic use, and are checked before any long computation.
MAX_INPUT_ROWS = 2_000_000
MAX_TABLE_ROWS = 10_000_000  # For a predictor's audit of a data frame or a Parquet file.
DEFAULT_GIGABYTES = 2
MAX_DISTINCT_VALUES = 100
MAX_TEXT_CHARS = 1_000_000
MAX_PIXELS = 80_000_000
MAX_TABLE_BYTES = 2**30
MIN_INDEPENDENT_UNITS = 10  # Fewer groups are too small a sample to clear a model.


def names_a_function(source: str) -> bool:
    """Whether a model source refers to a Python file, as in `file.py:function`."""
    if source.startswith((ENDPOINT_PREFIX, COLUMN_PREFIX)):
        return False
    return source.endswith(".py") or source.rpartition(":")[0].endswith(".py")


def names_activations(source: str) -> bool:
    return source.lower().endswith((".npy", ".npz", ".safetensors"))


def check_name(what: str, name: str | None, known: Collection[str], others: str = "") -> None:
    if name is not None and name not in known:
        raise InputError(f"Unknown {what} {name!r}. Use one of {listing(known, most=len(known))}{others}.")


def check_size(size: int, where: str) -> None:
    if size > MAX_TABLE_BYTES:
        raise InputError(f"{where} is larger than the limit of {MAX_TABLE_BYTES / 2**30:g} GB. Use a sample of it.")


def check_rows(count: int, where: str, limit: int = MAX_INPUT_ROWS) -> None:
    if count > limit:
        raise InputError(f"There are over {limit:,} rows in {where}, which is the limit. Use a sample of them.")


def check_characters(text: str, where: str) -> None:
    """Reject a lone surrogate, which no tokenizer accepts and no file can store."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{where} has a lone surrogate, U+{ord(text[error.start]):04X}: half of a character, as when a text is cut "
            "inside an emoji. Remove it, or restore the character."
        ) from error
