"""Setting bounds on measured contrasts, and keeping the ones that a verdict can turn on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from claimcard.causal.effects import Measured
from claimcard.causal.records import Contrast, ContrastEffect, Effect, Margins, Scale
from claimcard.core.arrays import Flags, Floats
from claimcard.core.record import Value
from claimcard.core.stats import Confidence, Estimates

SCALES = ("logit", "probability", "gain_free")


@dataclass(frozen=True, eq=False)
class Bounds:
    """What bounds depend on besides the data.

    Attributes:
        places: The number of sites, or of groups, that are tested.
        leading: The outputs that an effect may be headed by.
    """

    names: list[tuple[Value, Value]]
    outputs: list[str]
    sigma: Floats
    margins: Margins
    places: int
    leading: Flags

    def contrasts(self, measured: Sequence[Measured]) -> list[Contrast]:
        """Every contrast, in brief."""
        return [
            self._brief(measured, row, column) for row in range(len(measured)) for column in range(len(self.outputs))
        ]

    def effect(self, measured: Sequence[Measured], total: int) -> Effect:
        estimates = [self._estimates(contrast) for contrast in measured]
        unit = self.sigma if self.margins.unit == "logit" else 1.0

        def largest(name: str, bound: str, unit: Floats | float) -> tuple[int, int]:
            table = np.array([getattr(found[name], bound) * unit for found in estimates])
            return divmod(int(table.argmax()), table.shape[1])

        head = largest("logit r", "value", np.where(self.leading, 1.0, 1e-9))
        names = [name for name in estimates[0] if name not in ("mean", "asymmetry")]
        others = {largest(name, bound, unit) for name in names for bound in ("floor", "ceiling")} - {head}
        first, *rest = (self._whole(measured, estimates[row], row, column) for row, column in [head, *sorted(others)])
        fewest = min(contrast.samples for contrast in measured)
        groups = min(contrast.degrees for contrast in measured) + 1
        return Effect(**dict(first), others=rest, total=total, fewest=fewest, groups=groups)

    def _estimates(self, measured: Measured) -> dict[str, Estimates]:
        confidence = Confidence(measured.degrees, self.places * len(self.names) * len(self.outputs))
        values, errors = measured.values, {name: np.sqrt(value) for name, value in measured.variances.items()}
        found = {}
        for name, value in values.items():
            extra = measured.edit_errors.get(name, 0.0)
            if (scale := name.removesuffix(" square")) != name:
                found[f"{scale} r"] = confidence.root(value, errors[name], values[f"{scale} gross"], extra)
            elif name.endswith(" raw") and measured.has_placebo:
                found[name] = confidence.root(value, errors[name], value)
            elif name in ("mean", "asymmetry") or name.endswith(" m"):
                found[name] = confidence.signed(value, np.hypot(errors[name], extra))
        return found

    def _brief(self, measured: Sequence[Measured], row: int, column: int) -> Contrast:
        values = measured[row].values
        return Contrast(
            first=self.names[row][0],
            second=self.names[row][1],
            output=self.outputs[column],
            samples=measured[row].samples,
            mean=values["mean"][column],
            m=values["logit m"][column],
            r=np.sqrt(max(values["logit square"][column], 0)),
        )

    def _whole(
        self, measured: Sequence[Measured], found: dict[str, Estimates], row: int, column: int
    ) -> ContrastEffect:
        def scale(name: str) -> Scale | None:
            if f"{name} m" not in found:
                return None
            raw = found[f"{name} raw"].at(column) if f"{name} raw" in found else None
            return Scale(m=found[f"{name} m"].at(column), r=found[f"{name} r"].at(column), raw_r=raw)

        logit, probability, gain_free = map(scale, SCALES)
        assert logit is not None
        return ContrastEffect(
            **dict(self._brief(measured, row, column)),
            low=found["mean"].low[column],
            high=found["mean"].high[column],
            flip_rate=measured[row].flip_rate[column],
            sigma=self.sigma[column],
            forward=measured[row].values["forward"][column],
            backward=measured[row].values["backward"][column],
            asymmetry=found["asymmetry"].at(column),
            logit=logit,
            probability=probability,
            gain_free=gain_free,
        )
