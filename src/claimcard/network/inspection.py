"""Views of a session that controls need: the raw inputs as features, and a language model's other tokens."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, adaptive_avg_pool2d
from torch.overrides import TorchFunctionMode

from claimcard.core.arrays import Floats, Ids, Indices
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.data.rows import Rows
from claimcard.network.edits import RotateThrough
from claimcard.network.engine.session import Session
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.inputs.positions import select, select_in_text
from claimcard.network.tensors import first_tensor, with_first_tensor
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.hooks import Visit, visiting
from claimcard.network.tracing.trace import ModuleCall, Trace, nonlinearity_name, same_tensor

MOST_FEATURES = 1024
THUMBNAIL = 16
RECURS_IN = 8  # Texts.


def input_features(encoded: Encoded, rows: Indices) -> Floats:
    """What the input offers with no model: counts of the commonest tokens, a thumbnail, or the numbers themselves."""
    if encoded.tokens:
        return _token_counts([encoded.tokens[row].ids for row in rows])
    features: dict[int, Floats] = {}
    width = 0
    for batch in encoded.batches(rows, 256):
        values = first_tensor((batch.calls[0].args, batch.calls[0].kwargs))
        assert values is not None
        values = values.cpu().double()
        if values.ndim == 4:  # [rows, channels, height, width]
            size = (min(THUMBNAIL, values.shape[2]), min(THUMBNAIL, values.shape[3]))
            values = adaptive_avg_pool2d(values, size)
        flat = values.reshape(len(values), 1, -1)
        # Batches may differ in shape, so all are pooled to the width of the first.
        width = width or min(flat.shape[-1], MOST_FEATURES)
        pooled = adaptive_avg_pool1d(flat, width)[:, 0]  # [rows, width]
        features.update(zip(batch.items, pooled.numpy(), strict=True))
    return np.array([features[item] for item in range(len(rows))])


def _token_counts(texts: list[Ids]) -> Floats:
    """`[texts, tokens]`: a bag of words, over the tokens that occur in the most texts."""
    counts = list(map(Counter, texts))
    texts_with = Counter(chain.from_iterable(counts))
    vocabulary = [token for token, _ in texts_with.most_common(MOST_FEATURES)]
    table = np.zeros((len(texts), len(vocabulary)))
    for row, count in enumerate(counts):
        table[row] = [count[token] for token in vocabulary]
    return table


def token_types(encoded: Encoded, site: Site, rows: Indices) -> Indices | None:
    """The token at the site in each text. Where that hardly varies, the text's rarest token that still recurs."""
    if not (tokens := encoded.tokens):
        return None
    if isinstance(site.position, int):
        site = replace(site, position="last")
    at_site = []
    for row in rows:
        at_site.append(tokens[row].ids[select_in_text(site, encoded, row)[-1]])
    if max(Counter(at_site).values()) <= len(rows) / 2:
        return np.array(at_site)

    texts_with: Counter[int] = Counter()
    for row in rows:
        texts_with.update(set(tokens[row].ids))

    def rarest_that_recurs(token: int) -> tuple[bool, int, int]:
        return texts_with[token] < RECURS_IN, texts_with[token], token

    return np.array([min(tokens[row].ids, key=rarest_that_recurs) for row in rows])


def over_vocabulary(session: Session, inputs: Rows, pair: Indices | None = None) -> Session:
    """The same language model on these inputs, with every token as an answer."""
    interface = replace(session.encoded.interface, answers=(), score=None, generate=None, judge=None)
    marks = inputs.marks and [replace(own, answers=()) for own in inputs.marks]
    return Session(Encoded(interface, replace(inputs, marks=marks), pair))


# MERGED: Whether a site's basis is free, or a nonlinearity that acts on each unit fixes it.


def nonlinearity_after(trace: Trace, point: HookPoint) -> str | None:
    """The activation function that reads a site directly, as a module or as a function, if one does."""
    reader = _reading_module(trace, point)
    return type(reader.module).__name__ if reader else trace.nonlinearities.get(point.info.identity)


def run_rotated(session: Session, edit: RotateThrough, rows: Indices) -> Tensor:
    """`[rows, outputs]`, with the nonlinearity f that reads the site replaced by `x ↦ f(x R) Rᵀ`."""
    point = session.hook_point(edit.site)
    module = session.trace.module
    rotation = edit.values
    assert rotation is not None

    def turn(activation: Tensor, back: bool = False) -> Tensor:
        matrix = (rotation.T if back else rotation).to(activation)
        return point.layout.write(activation, slice(None), point.layout.read(activation) @ matrix)

    # A nonlinearity that is a module can be hooked on both sides. The watcher catches one that is a function.
    watcher = _Watcher(turn)
    visits: list[Visit] = [(point, watcher.watch)]
    if reader := _reading_module(session.trace, point):
        into = session.hook_point(Site(reader.path, io="input", call=reader.call))
        out_of = session.hook_point(Site(reader.path, call=reader.call))
        visits = [(into, turn), (out_of, partial(turn, back=True))]

    scores: dict[int, Tensor] = {}
    for batch in session.encoded.batches(rows, session.trace.tokens_per_batch()):
        with visiting(module, visits), watcher:
            columns = [call.scores(call.forward(module), session.encoded.interface.score) for call in batch.calls]
        scores.update(zip(batch.items.tolist(), torch.cat(columns, 1), strict=True))
    return torch.stack([scores[item] for item in range(len(rows))])


def _reading_module(trace: Trace, point: HookPoint) -> ModuleCall | None:
    for module_call in trace.module_calls:
        if module_call.start < point.time or not same_tensor(module_call.input, point.info):
            continue
        # Both torch and transformers keep their nonlinearities in a file of this name.
        if "activation" in type(module_call.module).__module__ and not any(module_call.module.children()):
            return module_call
    return None


class _Watcher(TorchFunctionMode):
    """Finds a nonlinearity that is called as a function, where no hook can."""

    def __init__(self, turn: Callable[..., Tensor]) -> None:
        super().__init__()
        self.turn = turn
        self.state: Tensor | None = None

    def watch(self, activation: Tensor) -> None:
        self.state = activation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if nonlinearity_name(func) and args and args[0] is self.state:
            return self.turn(func(self.turn(args[0]), *args[1:], **(kwargs or {})), back=True)
        return func(*args, **(kwargs or {}))


# MERGED: A site's state as a differentiable function of the model's input.


def state_function(session: Session, site: Site) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The inputs as the model takes them, and a function from such a tensor to flat states, `[n, features]`."""
    encoded = session.encoded
    module = session.trace.module
    point = session.hook_point(site)
    rows = np.arange(len(encoded))
    if encoded.tokens or encoded.shapes.any():
        raise InputError(
            "Only images or numbers of one shape can be optimised. Resize them alike, or pass embeddings for texts."
        )
    (call,) = encoded.calls(rows)
    given = first_tensor((call.args, call.kwargs))
    if given is None or not given.is_floating_point():
        raise InputError("The model's input is no floating-point tensor, so it cannot be optimised. Pass embeddings.")

    def states_of(inputs: Tensor) -> Tensor:
        captured: list[Tensor] = []

        def capture(activation: Tensor) -> None:
            captured.append(point.layout.read(activation).clone())

        args, kwargs = with_first_tensor((call.args, call.kwargs), inputs.to(given))
        with visiting(module, [(point, capture)]):
            replace(call, args=args, kwargs=kwargs).forward(module)
        states = captured[0]  # [n, positions, d]
        window = select(site, encoded, rows, states.shape[1], None).window
        return states[:, window].flatten(1).float()

    return given.float(), states_of
