"""The names that options take, where the code behind them needs torch. A command checks them before importing it."""

# Each short name, with torch's own names for the same type.
DTYPE_NAMES = {
    "fp32": ("float32", "float"),
    "fp64": ("float64", "double"),
    "bf16": ("bfloat16",),
    "fp16": ("float16", "half"),
}
ENGINES = ("auto", "plain")
# Each source of candidates, with its file in `auditing/sources`.
CANDIDATE_SOURCES = {
    "mean_shift": "fits",
    "leace": "fits",
    "probe": "fits",
    "pca": "components",
    "das": "search",
    "features": "features",
    "neurons": "neurons",
    "heads": "heads",
}
FEWEST_CONTROLS = 19
SCANS = ("positions", "heads")
PROJECTIONS = ("pca", "tsne", "umap")
MEASURES = ("cka", "rbf_cka", "svcca", "pwcca", "procrustes", "rsa", "overlap")
CALIBRATION_PARTS = (
    "paired",
    "unpaired",
    "assumptions",
    "margin",
    "regressors",
    "unnamed",
    "coverage",
    "ladder",
    "power",
    "sweeps",
)


def names_a_function(source: str) -> bool:
    """Whether a model is named as `file.py:function`."""
    return source.endswith(".py") or source.rpartition(":")[0].endswith(".py")
