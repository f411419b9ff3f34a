"""One pass over all of a monitor's data, which gives the features of every candidate probe and of the baselines."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.network.default_sites import default_sites
from claimcard.network.engine.capture import DiskStateStore, StateStore
from claimcard.network.engine.session import Session
from claimcard.network.forward import Call
from claimcard.network.tracing.trace import FLOAT_BYTES
from claimcard.workflows.monitor.pooling import Pass, Pool, watching
from claimcard.workflows.monitor.records import Place, Pooling

POOLING_OF_POSITION: dict[int | str, Pooling] = {"first": "first", 0: "first", "last": "last", -1: "last"}
MAX_OUTPUTS = 256


class Option(NamedTuple):
    """A site without a position, and one way of pooling it."""

    site: Site
    place: Place
    pooling: Pooling


def options_at(session: Session, sites: Sequence[Site] | None, is_own_probe: bool) -> list[Option]:
    """Return every pooling to try. A position that the user names fixes the pooling, and `@all` means the mean."""
    options = []
    for site in default_sites(session) if sites is None else sites:
        if site.position not in (None, "all", *POOLING_OF_POSITION):
            raise InputError(
                f"A monitor reads the first token, the last or all of them, and cannot read {str(site)!r}. Use @first, "
                "@last, @all, or no position."
            )
        point = session.hook_point(site)
        if site.part == "pattern" or point.layout.joined:
            if sites is None:
                continue
            raise InputError(f"{str(site)!r} has no fixed features for each input. Choose the enclosing block.")
        encoded = session.encoded
        is_other_sequence = site.path in encoded.decoder_paths | encoded.non_text_paths
        place = Place(
            path=next(path for path, part in session.trace.module.named_modules() if part is point.module_call.module),
            io=point.io,
            call=session.trace.call_number(point.module_call),
            batch_axis=point.layout.batch_axis,
            feature_axis=point.layout.feature_axis,
            features=(point.layout.features.start, point.layout.features.stop),
            follows_text=point.is_sequence and not is_other_sequence,
            virtual=encoded.virtual,
        )
        poolings: list[Pooling] = [POOLING_OF_POSITION.get(site.position, "mean")]  # type: ignore[arg-type]
        is_fixed = is_own_probe or (sites is not None and site.position is not None)
        if not is_fixed and (point.positions > 1 or encoded.tokens):
            poolings += ["mean", "max"]
            if point.is_sequence and site.position is None:
                poolings.append("last" if encoded.continued else "first")
        options += [Option(replace(site, position=None), place, pooling) for pooling in dict.fromkeys(poolings)]
    return list(dict.fromkeys(options))


@dataclass(frozen=True, eq=False)
class Features:
    """The pooled activations of every row, and the model's outputs if it has any."""

    stores: dict[Option, StateStore]
    stored_at: Indices
    outputs: Floats | None

    def of(self, option: Option, rows: Indices | slice = slice(None)) -> Floats:
        return to_floats(self.stores[option].at(self.stored_at[rows]))


class _OutputReader:
    """Reads a model's outputs. Of a whole vocabulary, it keeps the tokens that are likeliest in the first batch."""

    def __init__(self, session: Session) -> None:
        self._encoded = session.encoded
        self._columns: Tensor | None = None

    def read(self, call: Call, result: object, rows: Indices) -> Tensor | None:
        try:
            scores = self._encoded.by_answer(call.scores(result, self._encoded.interface.score), rows)
        except InputError:  # The model has no head.
            return None
        if self._encoded.continued and scores.shape[1] > MAX_OUTPUTS:
            scores = scores.log_softmax(1)
            if self._columns is None:
                self._columns = scores.exp().mean(0).topk(MAX_OUTPUTS).indices
            scores = scores[:, self._columns]
        return scores.cpu()


def capture_features(session: Session, options: Sequence[Option], special_ids: Sequence[int]) -> Features:
    encoded, module = session.encoded, session.trace.module
    rows = encoded.inputs.rows
    size = FLOAT_BYTES * len(rows) * sum(session.hook_point(option.site).width for option in options)
    fits_in_memory = size <= session.memory / 2
    stores = {option: StateStore() if fits_in_memory else DiskStateStore() for option in options}
    pooled: dict[Option, Tensor] = {}

    def visit(place: Place, *activations: Tensor) -> None:
        for option in options:
            if option.place == place:
                pooled[option] = Pool(option.pooling, *activations).features.cpu()

    batches = list(session.batched(rows, {option.site for option in options}))
    reader = _OutputReader(session)
    outputs = []
    done = 0
    places = list(dict.fromkeys(option.place for option in options))
    with session.engine.tuned(), watching(module, places, Pass(special_ids), visit):
        for items in batches:
            call = encoded.calls(items)[0]
            outputs.append(reader.read(call, call.forward(module), items))
            for option, store in stores.items():
                if option not in pooled or not pooled[option].isfinite().all():
                    raise InputError(
                        f"The activation at {str(option.site)!r} is missing, NaN or infinite for some inputs. Choose a "
                        "site that every input passes through, and use fp32 if the model runs in fp16."
                    )
                store.append(pooled.pop(option))
            done += encoded.lengths[items].sum()
            progress.advance(done / encoded.lengths.sum())

    stored_at = np.concatenate(batches).argsort()
    found = [scores for scores in outputs if scores is not None]
    has_outputs = len(found) == len(batches) and len({scores.shape[1] for scores in found}) == 1
    return Features(stores, stored_at, to_floats(torch.cat(found))[stored_at] if has_outputs else None)
