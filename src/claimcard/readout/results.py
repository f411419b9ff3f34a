"""What the readout experiments find, as plain data."""

from claimcard.core.record import Record


class LeaveOneOut(Record):
    """`above_random` is the share of real pairs past the 95th percentile of random ones: 5% by chance."""

    projections: list[float]
    random_percentiles: list[float]
    above_random: float


class Orthogonality(Record):
    names: list[str]
    cosines: dict[str, list[list[float]]]


class Measurement(Record):
    """Each context's score, and the AUC with which the scores tell `high` from `low`."""

    low: list[float]
    high: list[float]
    auc: float


class Intervention(Record):
    """For each dose: each contrast's change of log-odds, and each state's likeliest token."""

    doses: list[float]
    changes: dict[str, list[float]]
    top_tokens: list[list[str]]


class Agreement(Record):
    """The intervention `fitted` from contexts, and its cosine with the derived one, beside shuffled contexts'."""

    fitted: list[float]
    cosine: float
    euclidean_cosine: float
    shuffled_95th: float


class CategoryScore(Record):
    """Mean projections on a category's vector, where 1 is a member and 0 a stranger."""

    name: str
    tokens: int
    fitted: float
    held_out: float
    random: float
    shuffled_held_out: float


class Statement(Record):
    """Cosines that should be zero, and the same with the vocabulary's rows shuffled."""

    name: str
    cosines: list[float]
    shuffled: list[float]


class Hierarchy(Record):
    categories: list[CategoryScore]
    statements: list[Statement]
    too_small: dict[str, int]


class ConceptResult(Record):
    """One word list. `dropped` gives the reason for each pair that was not used."""

    pairs: int
    dropped: list[str]
    dispersion: float | None = None
    leave_one_out: LeaveOneOut | None = None
    measurement: Measurement | None = None
    agreement: Agreement | None = None
    intervention: Intervention | None = None


class GeometryReport(Record):
    """The content of `geometry.json`."""

    format: int = 1
    model: str
    fit: dict[str, float | int | str]
    seed: int
    concepts: dict[str, ConceptResult]
    orthogonality: Orthogonality | None
    contexts: tuple[str, str] | None
    prompts: list[str]
    hierarchy: Hierarchy | None
    notes: list[str]
