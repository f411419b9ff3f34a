"""How many pairs each step inside the model starts with, and may go on to. The swap in the input always takes all."""

from dataclasses import dataclass

from claimcard.options import AuditOptions

GROWTH = 4


@dataclass(frozen=True)
class Effort:
    """Sizes are in pairs, or without pairs in rows.

    Attributes:
        first_look: For a site. `most_pairs` is where its looks end, and None if they may take every pair.
        control_rows: For the positive control, at each of its looks.
        few: For whatever makes many runs, such as the matched controls. A candidate that was not chosen gets half.
        tested: The least and the most for the chosen candidate.
        mapped: For the map of positions.
    """

    first_look: int
    most_pairs: int | None
    control_rows: tuple[int, ...]
    few: int
    tested: tuple[int, int]
    mapped: int

    @classmethod
    def of(cls, options: AuditOptions, pairs: int | None, writes_replies: bool) -> "Effort":
        """`pairs` is None without any. A model is then cleared only if its sites are, so they may take every row."""
        for_release = options.calls_for("release")
        if writes_replies and not for_release:  # A reply takes dozens of passes.
            return cls(32, 128 if pairs else None, (16, 64), 8, (16, 64), 4)
        if pairs is None:
            return cls(4096 if for_release else 2048, None, (256,), 64, (512, 512) if for_release else (256, 256), 16)
        if for_release:
            return cls(512, None, (256,), 64, (256, 512), 16)
        # A further look is allowed where it stays a small part of the first pass.
        most_pairs = 2048 if pairs >= 16 * 1024 else 512
        few = 64 if options.calls_for("sensitivity") else 32
        return cls(128, most_pairs, (32, 192), few, (2 * few, 256), 6)

    def looks(self, available: int, least: int = 0) -> list[int]:
        """The sizes at which a site's intervals are looked at. They are fixed before any is seen."""
        sizes = [max(self.first_look, least)]
        last = min(available, max(self.most_pairs or available, sizes[0]))
        while sizes[-1] < last:
            sizes.append(GROWTH * sizes[-1])
        sizes[-1] = last
        # A look that leaves only a few out saves nothing, and would widen every interval.
        if 1.5 * last >= available:
            sizes[-1] = available
        return [size for size in sizes[:-1] if 1.5 * size < sizes[-1]] + sizes[-1:]
