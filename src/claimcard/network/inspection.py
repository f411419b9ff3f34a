"""Specialised views of a session, used by the controls and the research tools.

They cover model-free input features, next-token logits over the whole vocabulary, the test for a privileged basis, and
a site's activation as a differentiable function of the input.
"""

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
from claimcard.network.tracing.hooks import SiteHook, hook_sites
from claimcard.network.tracing.trace import ModuleCall, Trace, nonlinearity_name, same_tensor

MAX_FEATURES = 1024
THUMBNAIL_SIZE = 16
MIN_OCCURRENCES = 8  # The number of texts that a token must occur in to count as recurring.


def input_features(encoded: Encoded, rows: Indices) -> Floats:
    """Compute model-free features of the inputs: counts of the commonest tokens, a thumbnail, or the raw values."""
    if encoded.tokens:
        return _token_counts([encoded.tokens[row].ids for row in rows])
    features: dict[int, Floats] = {}
    width = 0
    for batch in encoded.batches(rows, 256):
        values = first_tensor((batch.calls[0].args, batch.calls[0].kwargs))
        assert values is not None
        values = values.cpu().double()
        if values.ndim == 4:  # [rows, channels, height, width]
            size = (min(THUMBNAIL_SIZE, values.shape[2]), min(THUMBNAIL_SIZE, values.shape[3]))
            values = adaptive_avg_pool2d(values, size)
        flat = values.reshape(len(values), 1, -1)
        # Batches may differ in shape, so all are pooled to the width of the first.
        width = width or min(flat.shape[-1], MAX_FEATURES)
        pooled = adaptive_avg_pool1d(flat, width)[:, 0]  # [rows, width]
        features.update(zip(batch.items, pooled.numpy(), strict=True))
    return np.array([features[item] for item in range(len(rows))])


def _token_counts(texts: list[Ids]) -> Floats:
    """Return a bag of words, `[texts, tokens]`, over the tokens with the highest document frequency."""
    counts = list(map(Counter, texts))
    document_frequency = Counter(chain.from_iterable(counts))
    vocabulary = [token for token, _ in document_frequency.most_common(MAX_FEATURES)]
    table = np.zeros((len(texts), len(vocabulary)))
    for row, count in enumerate(counts):
        table[row] = [count[token] for token in vocabulary]
    return table


def token_types(encoded: Encoded, site: Site, rows: Indices) -> Indices | None:
    """Return each text's token at the site, or its rarest recurring token if the token at the site hardly varies."""
    if not (tokens := encoded.tokens):
        return None
    if isinstance(site.position, int):
        site = replace(site, position="last")
    at_site = []
    for row in rows:
        at_site.append(tokens[row].ids[select_in_text(site, encoded, row)[-1]])
    if max(Counter(at_site).values()) <= len(rows) / 2:
        return np.array(at_site)

    document_frequency: Counter[int] = Counter()
    for row in rows:
        document_frequency.update(set(tokens[row].ids))

    def rarity_key(token: int) -> tuple[bool, int, int]:
        return document_frequency[token] < MIN_OCCURRENCES, document_frequency[token], token

    return np.array([min(tokens[row].ids, key=rarity_key) for row in rows])


def vocabulary_session(session: Session, inputs: Rows, pair: Indices | None = None) -> Session:
    """Return a session on these inputs whose outputs are the language model's logits for every token."""
    return Session(session.encoded.without_answers(inputs, pair))


def nonlinearity_after(trace: Trace, point: HookPoint) -> str | None:
    """Return the name of the activation function (a module or a function) applied directly to a site, if any."""
    nonlinearity = _nonlinearity_call(trace, point)
    return type(nonlinearity.module).__name__ if nonlinearity else trace.nonlinearities.get(point.info.identity)


def run_rotated(session: Session, edit: RotateThrough, rows: Indices) -> Tensor:
    """Return the outputs, `[rows, outputs]`, with the nonlinearity f after the site replaced by `x ↦ f(x R) Rᵀ`."""
    point = session.hook_point(edit.site)
    module = session.trace.module
    rotation = edit.values
    assert rotation is not None

    def rotate(activation: Tensor, back: bool = False) -> Tensor:
        matrix = (rotation.T if back else rotation).to(activation)
        return point.layout.write(activation, slice(None), point.layout.read(activation) @ matrix)

    # A nonlinearity module is hooked on both sides. The watcher intercepts a functional one.
    watcher = _RotationWatcher(rotate)
    visits: list[SiteHook] = [(point, watcher.watch)]
    if nonlinearity := _nonlinearity_call(session.trace, point):
        input_point = session.hook_point(Site(nonlinearity.path, io="input", call=nonlinearity.call))
        output_point = session.hook_point(Site(nonlinearity.path, call=nonlinearity.call))
        visits = [(input_point, rotate), (output_point, partial(rotate, back=True))]

    scores: dict[int, Tensor] = {}
    for batch in session.encoded.batches(rows, session.trace.tokens_per_batch()):
        with hook_sites(module, visits), watcher:
            columns = [call.scores(call.forward(module), session.encoded.interface.score) for call in batch.calls]
        by_answer = session.encoded.by_answer(torch.cat(columns, 1), batch.rows)
        scores.update(zip(batch.items.tolist(), by_answer, strict=True))
    return torch.stack([scores[item] for item in range(len(rows))])


def _nonlinearity_call(trace: Trace, point: HookPoint) -> ModuleCall | None:
    for module_call in trace.module_calls:
        if module_call.start < point.time or not same_tensor(module_call.input, point.info):
            continue
        # Both torch and transformers define their nonlinearities in a file with this word in its name.
        if "activation" in type(module_call.module).__module__ and not any(module_call.module.children()):
            return module_call
    return None


class _RotationWatcher(TorchFunctionMode):
    """Rotates around a nonlinearity that is called as a function, which hooks cannot intercept."""

    def __init__(self, rotate: Callable[..., Tensor]) -> None:
        super().__init__()
        self.rotate = rotate
        self.state: Tensor | None = None

    def watch(self, activation: Tensor) -> None:
        self.state = activation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if nonlinearity_name(func) and args and args[0] is self.state:
            return self.rotate(func(self.rotate(args[0]), *args[1:], **(kwargs or {})), back=True)
        return func(*args, **(kwargs or {}))


def state_function(session: Session, site: Site) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Return the input tensor, and a differentiable function from such a tensor to activations, `[n, features]`."""
    encoded = session.encoded
    module = session.trace.module
    point = session.hook_point(site)
    rows = np.arange(len(encoded))
    if encoded.tokens or encoded.shapes.any():
        raise InputError(
            "Only images or numeric inputs of one shape can be optimised. Resize them to the same shape, or pass "
            "embeddings for texts."
        )
    (call,) = encoded.calls(rows)
    model_input = first_tensor((call.args, call.kwargs))
    if model_input is None or not model_input.is_floating_point():
        raise InputError(
            "The model's input is not a floating-point tensor, so it cannot be optimised. Pass embeddings."
        )

    def states_of(inputs: Tensor) -> Tensor:
        captured: list[Tensor] = []

        def capture(activation: Tensor) -> None:
            captured.append(point.layout.read(activation).clone())

        args, kwargs = with_first_tensor((call.args, call.kwargs), inputs.to(model_input))
        with hook_sites(module, [(point, capture)]):
            replace(call, args=args, kwargs=kwargs).forward(module)
        states = captured[0]  # [n, positions, d]
        window = select(site, encoded, rows, states.shape[1], None).window
        return states[:, window].flatten(1).float()

    return model_input.float(), states_of
