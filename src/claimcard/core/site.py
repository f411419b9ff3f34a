"""`Site`: a place in a model where activations are read or edited.

A site holds a module's name and not the module, so it can be stored on a card, typed in a command and used on another
checkpoint.
"""

import re
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Literal

from claimcard.core.errors import InputError, listing

NAMED_POSITIONS = ("first", "last", "all", "diff", "mask")
HEAD_PARTS = ("query", "key", "value", "pattern")
_TEXT_FORM = re.compile(
    r"(?P<path>[^:#@/]*)(?::(?P<io>input|output))?(?:#(?P<call>\d+))?(?:@(?P<position>-?\w+))?"
    r"(?:/head=(?P<head>\d+)(?:/(?P<part>[a-z]+))?)?(?:/neuron=(?P<neuron>\d+))?(?:/axis=(?P<axis>-?\d+))?"
)


@dataclass(frozen=True)
class Site:
    """A module's input or output, or a part of it.

    The text form is `path[:input][#call][@position][/head=N[/part]][/neuron=N][/axis=N]`.

    Args:
        path: The module's dotted name, as in `named_modules()`. The model itself is `""`.
        io: Whether the activation is the module's first tensor argument or its first tensor result.
        call: For a module that runs more than once, the index of the call, from 0.
        axis: The feature axis. It is inferred from the neighbouring layers unless given.
        position: `"first"`, `"last"`, an index, `"all"`, `"diff"` (the tokens where a pair's members differ), `"mask"`
            (a masked language model's mask token), or the name of one of the examples' `spans`. The default is the same
            as `"all"`, except that a feature map is edited with one shift for all of its positions.
        head: Selects the features of one attention head.
        part: Selects that head's `"query"`, `"key"`, `"value"` or attention `"pattern"` instead of its output. With
            grouped-query attention, keys and values are shared, so an edit to them affects the whole group.
        neuron: Selects one feature or channel, indexed within the head if `head` is given.

    Raises:
        InputError: If the path contains a separator of the text form, or another argument is invalid.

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
    part: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.path, str) or re.search("[:#@/]", self.path):
            raise InputError(f"{self.path!r} is not a module's dotted name. For a site's text form, use Site.parse.")
        if self.io not in ("input", "output"):
            raise InputError(f"io is {self.io!r}. Use 'input' or 'output'.")
        for name in ("call", "axis", "position", "head", "neuron"):
            value = getattr(self, name)
            if isinstance(value, Integral) and (int(value) >= 0 or name in ("axis", "position")):
                object.__setattr__(self, name, int(value))
            elif name == "position" and not (value is None or (isinstance(value, str) and value.isidentifier())):
                raise InputError(
                    f"Unknown position {value!r}. Use an index, a span's name, or one of {listing(NAMED_POSITIONS)}."
                )
            elif name != "position" and value is not None:
                raise InputError(f"A site's {name} is {value!r}. Give an index, counted from 0.")
        if self.part is not None and (self.part not in HEAD_PARTS or self.head is None or self.io == "input"):
            raise InputError(
                f"A part is one of {listing(HEAD_PARTS)}, and belongs to one head of an attention module, as in "
                "'transformer.h.9.attn/head=9/query'."
            )

    @classmethod
    def parse(cls, text: "str | Site") -> "Site":
        """Parse a site from its text form, as returned by `str(site)`.

        Args:
            text: `path[:input][#call][@position][/head=N[/part]][/neuron=N][/axis=N]`. A `Site` is returned as it is.

        Returns:
            The site. It is checked against a model only when it is used.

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
        return cls(match["path"], io=io, position=position, part=match["part"], **numbers)

    def __str__(self) -> str:
        text = self.path
        if self.io == "input" or not self.path:  # The model's output would otherwise be an empty string.
            text += f":{self.io}"
        separators = ("#", "@", "/head=", "/", "/neuron=", "/axis=")
        values = (self.call, self.position, self.head, self.part, self.neuron, self.axis)
        for separator, value in zip(separators, values, strict=True):
            if value is not None:
                text += f"{separator}{value}"
        return text


def is_span(site: Site) -> bool:
    """Whether the position is a token range that varies by text: `diff`, or a named span."""
    return site.position == "diff" or (isinstance(site.position, str) and site.position not in NAMED_POSITIONS)


def needs_equal_sizes(site: Site) -> bool:
    """Whether the activation's size depends on the input's, so that patching needs a donor of the same size."""
    return site.position in (None, "all") or site.part == "pattern"


def check_span_name(name: object) -> None:
    if not (isinstance(name, str) and name.isidentifier()) or name in NAMED_POSITIONS:
        raise InputError(
            f"A span cannot be called {name!r}. Use one word of letters, digits and underscores that begins with a "
            f"letter, other than {listing(NAMED_POSITIONS)}."
        )


def check_position(site: Site, span_names: Collection[str]) -> None:
    """Raise an error if the position is neither built in nor one of the examples' spans."""
    if is_span(site) and site.position != "diff" and site.position not in span_names:
        known = [*span_names, *NAMED_POSITIONS]
        raise InputError(
            f"Unknown position {site.position!r}. Use an index, or one of {listing(known, len(known))}. To name a span "
            "of each text, pass Examples(..., spans=...) or --span."
        )
