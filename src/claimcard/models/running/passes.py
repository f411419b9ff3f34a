"""Following a language model through its passes, to know which tokens of the text each one holds.

A pass that continues from a cache holds only the newest tokens, and an adapter may put virtual tokens in front. So an
activation is placed by its end: its last position is always the newest token.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from claimcard.core.layout import first_tensor
from claimcard.models.huggingface import pretrained_part

CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
# Given the module that is called, a block for the call to run in.
Around: TypeAlias = Callable[[nn.Module], AbstractContextManager[None]]


@dataclass(frozen=True, eq=False)
class Prompts:
    """A batch of prompts, padded to `width`. `last` indexes the last token of each."""

    given: Tensor
    width: int
    last: Tensor

    @classmethod
    def of(cls, given: Tensor, mask: Any, cached: int = 0) -> "Prompts":
        """From token ids or embeddings, their attention mask, and the number of earlier tokens in a cache."""
        if not (isinstance(mask, Tensor) and mask.ndim == 2):
            mask = torch.ones(len(given), cached + given.shape[1])
        real = mask.cpu().bool().int()
        width = real.shape[1]
        # Padding may be on either side, and argmax finds the first 1.
        last = width - 1 - real.flip(1).argmax(1)
        return cls(given, width, last)


class Passes:
    """The current prompts, and how far the text has come.

    A call of `generate` states its prompts. Any other pass brings new ones, unless it continues the pass before: from
    a cache, or by repeating that one's prompts with one token more.

    Attributes:
        end: The number of tokens up to the end of the latest pass, with padding and without virtual tokens.
        running: Whether a pass is under way.
    """

    def __init__(self, module: nn.Module, virtual: int) -> None:
        self._module = module
        self._virtual = virtual
        self._inner = pretrained_part(module)
        self._prompts: Prompts | None = None
        self._generating = False
        self._counted_virtual = 0  # The virtual tokens that this generation's passes count along with the text.
        self.end = 0
        self.running = False

    @contextmanager
    def followed(self, around_pass: Around, around_generation: Around) -> Iterator[None]:
        """Follow the model within this block.

        A wrapper's `generate`, such as PEFT's, runs the Hugging Face model inside it and never the wrapper's own
        `forward`. And a wrapper may call the inner `forward` directly, which skips hooks. So both are wrapped.
        """
        with ExitStack() as undo:
            for module in {self._module, self._inner}:
                undo.enter_context(_wrapped(module, "forward", partial(self._pass, module, around_pass)))
            undo.enter_context(_wrapped(self._inner, "generate", partial(self._generation, around_generation)))
            yield

    def last_of_prompts(self, rows: int) -> Tensor:
        """`[rows]`: the column of each prompt's last token. Beams and samples of one prompt are next to each other."""
        assert self._prompts is not None
        return self._prompts.last.repeat_interleave(rows // len(self._prompts.last))

    def _generation(self, around: Around, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        named = _by_name(generate, args, kwargs)
        given = _tokens(named)
        if given is None or self._generating:
            return generate(*args, **kwargs)
        self._prompts = Prompts.of(given, named.get("attention_mask"))
        self.end = 0
        self._generating = True
        try:
            with around(self._inner):
                return generate(*args, **kwargs)
        finally:
            self._generating = False

    def _pass(
        self, module: nn.Module, around: Around, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.running:  # The wrapper's pass has reached the model inside it.
            return forward(*args, **kwargs)
        self._locate(_by_name(forward, args, kwargs))
        self.running = True
        try:
            with around(module):
                return forward(*args, **kwargs)
        finally:
            self.running = False

    def _locate(self, named: Mapping[str, Any]) -> None:
        """From the arguments of a pass, find where in the text it ends, and whether it brings new prompts."""
        given = _tokens(named)
        if given is None:
            given = first_tensor(named)
        assert given is not None
        cached = self._cached(named)
        end = cached + given.shape[1]
        if self._generating:
            assert self._prompts is not None
            if self.end == 0:
                # Only a first pass that is longer than the prompts shows that virtual tokens are counted with them.
                counts_virtual = end >= self._prompts.width + self._virtual
                self._counted_virtual = self._virtual if counts_virtual else 0
            end -= self._counted_virtual
        elif not self._continues(given, cached):
            self._prompts = Prompts.of(given, named.get("attention_mask"), cached)
        self.end = end

    def _continues(self, given: Tensor, cached: int) -> bool:
        prompts = self._prompts
        if prompts is None or len(given) % len(prompts.given):
            return False
        if cached:
            return True
        return given.shape[1] == self.end + 1 and given[:, : prompts.width].equal(prompts.given)

    def _cached(self, named: Mapping[str, Any]) -> int:
        """The number of tokens that the pass takes from a cache."""
        for name, value in named.items():
            if hasattr(value, "get_seq_length"):
                with suppress(ValueError):
                    return int(value.get_seq_length())
            if name in CACHE_ARGUMENTS and value is not None:
                return self.end  # A recurrent model's state does not say how many tokens it has seen.
        return 0


def _by_name(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs


def _tokens(named: Mapping[str, Any]) -> Tensor | None:
    """The token ids `[rows, tokens]`, or the embeddings `[rows, tokens, d]` that stand in for them."""
    return first_tensor([named.get(name) for name in ("inputs_embeds", "input_ids", "inputs")])


@contextmanager
def _wrapped(module: nn.Module, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Pass calls of a method through `wrapper`. The method's signature stays, since transformers reads it."""
    own = vars(module)
    method = getattr(module, name)
    was_own = name in own
    own[name] = update_wrapper(partial(wrapper, method), method, updated=())
    try:
        yield
    finally:
        if was_own:
            own[name] = method
        else:
            del own[name]
