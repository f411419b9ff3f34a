"""Where in a model a state is read or edited.

A site is a name and holds no module, so it can be stored on a card, typed in a command and used on another checkpoint.
"""

import re
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Literal

from claimcard.core.errors import InputError, listing

NAMED_POSITIONS = ("first", "last", "all", "diff", "mask")
_TEXT_FORM = re.compile(
    r"(?P<path>[^:#@/]*)(?::(?P<io>input|output))?(?:#(?P<call>\d+))?(?:@(?P<position>-?\w+))?"
    r"(?:/head=(?P<head>\d+))?(?:/neuron=(?P<neuron>\d+))?(?:/axis=(?P<axis>-?\d+))?"
)


@dataclass(frozen=True)
class Site:
    """A module's input or output, or a part of it.

    The text form is `path[:input][#call][@position][/head=N][/neuron=N][/axis=N]`.

    Args:
        path: The module's dotted name, as in `named_modules()`. The model itself is `""`.
        io: Whether the state is the module's first tensor argument or its first tensor result.
        call: Which call, from 0, of a module that runs more than once.
        axis: The feature axis. It is inferred from the neighbouring layers unless given.
        position: `"first"`, `"last"`, an index, `"all"`, `"diff"` (the tokens where a pair's members differ) or
            `"mask"` (a masked language model's mask token). Without one the site is whole: the same as `"all"`,
            except that a feature map is edited with one shift for all of its positions.
        head: One attention head's features.
        neuron: One feature or channel, counted within the head if there is one.

    Raises:
        InputError: If the path holds a mark of the text form, or another argument is not valid.

    Examples:
        >>> print(cc.Site("transformer.h.4.attn", position="last", head=2))
        transformer.h.4.attn@last/head=2
    """

    path: str
    _: KW_ONLY
    io: Literal["input", "output"] = "output"
    call: int | None = None
    axis: int | None = None
    position: int | str | None = None
    head: int | None = None
    neuron: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.path, str) or re.search("[:#@/]", self.path):
            raise InputError(f"{self.path!r} is not a module's dotted name. For a site's text form, use Site.parse.")
        if self.io not in ("input", "output"):
            raise InputError(f"io is {self.io!r}. Use 'input' or 'output'.")
        for name in ("call", "axis", "position", "head", "neuron"):
            value = getattr(self, name)
            if isinstance(value, Integral) and (int(value) >= 0 or name in ("axis", "position")):
                object.__setattr__(self, name, int(value))
            elif name == "position" and value not in (None, *NAMED_POSITIONS):
                raise InputError(f"Unknown position {value!r}. Use an index, or one of {listing(NAMED_POSITIONS)}.")
            elif name != "position" and value is not None:
                raise InputError(f"A site's {name} is {value!r}. Give an index, counted from 0.")

    @classmethod
    def parse(cls, text: "str | Site") -> "Site":
        """Read a site from its text form, which `str(site)` gives.

        Args:
            text: `path[:input][#call][@position][/head=N][/neuron=N][/axis=N]`. A `Site` is returned as it is.

        Returns:
            The site. Whether a model has it is checked only when it is used.

        Raises:
            InputError: If the text is not of that form.

        Examples:
            >>> cc.Site.parse("transformer.h.4@last") == cc.Site("transformer.h.4", position="last")
            True
        """
        if isinstance(text, Site):
            return text
        match = _TEXT_FORM.fullmatch(text.strip()) if isinstance(text, str) else None
        if match is None:
            raise InputError(
                f"Cannot read the site {text!r}. Write path[:input][#call][@position][/head=N], "
                "such as 'transformer.h.4@last'."
            )
        numbers = {name: int(match[name]) for name in ("call", "axis", "head", "neuron") if match[name] is not None}
        position = match["position"]
        if position is not None and position.lstrip("-").isdecimal():
            position = int(position)
        io: Literal["input", "output"] = "input" if match["io"] == "input" else "output"
        return cls(match["path"], io=io, position=position, **numbers)

    def __str__(self) -> str:
        text = self.path
        if self.io == "input" or not self.path:  # The model's own output would otherwise be an empty text.
            text += f":{self.io}"
        parts = {"#": self.call, "@": self.position, "/head=": self.head, "/neuron=": self.neuron, "/axis=": self.axis}
        for mark, value in parts.items():
            if value is not None:
                text += f"{mark}{value}"
        return text
