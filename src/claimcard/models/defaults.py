"""Choosing sites when the user names none: the blocks' outputs, at the position that the head reads."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from claimcard.core.edits import Add
from claimcard.core.errors import InputError, ModelError
from claimcard.core.site import Site
from claimcard.models import huggingface
from claimcard.models.blocks import blocks_of, is_usable
from claimcard.models.encoding import Encoded
from claimcard.models.session import Session
from claimcard.models.survey import Firing, Survey

FINISHERS = ("activation", "batchnorm", "instancenorm", "normalization")
RESHAPERS = ("pooling", "dropout", "flatten")


def default_sites(session: Session) -> list[Site]:
    survey = session.survey
    sites = [_site(survey, firing) for firing in blocks_of(survey) or _layers(survey)]
    if not _images_correspond(session.encoded):
        sites = [site for site in sites if not session.tap(site).layout.joined]
    if not sites and survey.firings[0].input:
        return [Site("", io="input")]
    if not sites:
        names = [firing.path for firing in survey.firings[1:]]
        raise InputError(f"Found no layers to audit. Name sites (--site) among the modules that run: {names[:20]}.")
    # An encoder and its decoder, or a tower for images and one for texts, are each read at a position of their own.
    stacks = defaultdict(list)
    for site in sites:
        if session.tap(site).is_sequence:
            stacks[re.sub(r"\d+", "", site.path) if huggingface.config_of(survey.module) else ""].append(site)
    positions: dict[Site, Any] = {}
    for stack in stacks.values():
        writes = session.encoded.continued and stack is list(stacks.values())[-1]
        positions |= dict.fromkeys(stack, "last" if writes else _position_read(session, stack[-1]))
    return [replace(site, position=positions.get(site)) for site in sites]


def every_site(survey: Survey) -> list[Site]:
    """The output of every call that has one for each example."""
    return [_site(survey, firing) for firing in survey.firings[1:] if is_usable(firing)]


def sites_after(session: Session, site: Site, known: Sequence[Site]) -> list[Site]:
    """A few sites that run after this one, and hold neither the same tensor nor the model's result."""
    survey, here = session.survey, session.tap(site)
    result = survey.firings[0].output

    def later(options: Iterable[Site]) -> list[Site]:
        taps = sorted((session.tap(option) for option in dict.fromkeys(options)), key=lambda tap: tap.time)
        after = (tap for tap in taps if tap.time > here.time and tap.seen.identity != here.seen.identity)
        return [tap.site for tap in after if not result or tap.seen.shape != result.shape]

    found = later([*known, *default_sites(session)]) if survey.firings[1:] else []
    if not found:
        position = site.position if site.position in ("first", "last", "mask") else None
        others = later(every_site(survey))
        found = [replace(other, position=position) if session.tap(other).is_sequence else other for other in others]
    return list(dict.fromkeys(found[:2] + found[-1:]))


def _images_correspond(encoded: Encoded) -> bool:
    """Whether every row has an image, of the same size as its partners', so that their patches can be exchanged."""
    shapes = [tokens.image_shape for tokens in encoded.tokens or ()]
    if not all(shapes):
        return False
    if encoded.pair is None or not shapes:
        return True
    return len(set(zip(encoded.pair, shapes, strict=True))) == len(set(encoded.pair))


def _site(survey: Survey, firing: Firing) -> Site:
    return Site(firing.path, call=firing.call if survey.calls[id(firing.module)] > 1 else None)


def _layers(survey: Survey) -> list[Firing]:
    """In a model without blocks: each layer, after the normalisation and activation that finish it."""
    parents = {id(firing.parent) for firing in survey.firings}
    layers: list[Firing] = []
    flowing = None
    for firing in survey.firings[1:]:
        if id(firing) in parents or not firing.output or not is_usable(firing):
            continue
        family = type(firing.module).__module__.removeprefix("torch.nn.modules.")
        if family in FINISHERS and layers and firing.input and firing.input.identity == flowing:
            layers[-1] = firing
        elif family not in RESHAPERS:
            layers.append(firing)
        flowing = firing.output.identity
    result = survey.firings[0].output
    if layers and result and layers[-1].output:
        same_size = torch.Size(layers[-1].output.shape).numel() == torch.Size(result.shape).numel()
        return layers[:-1] if same_size else layers
    return layers


def _position_read(session: Session, last: Site) -> str | None:
    """The one position of the last block that reaches the output, if there is one, found by trying each."""
    tap, encoded = session.tap(last), session.encoded
    if huggingface.is_masked_lm(session.survey.module):
        return "mask" if encoded.interface.answers else None
    rows = session.survey.rows[:2]
    size = session.capture([last], rows, pool=False)[last].abs().mean()
    push = size * torch.randn(tap.width, generator=torch.Generator().manual_seed(0))
    try:
        clean, everywhere, *alone = session.run(
            [(), *((Add(replace(last, position=position), push),) for position in ("all", "first", "last"))], rows
        )
    except ModelError:
        raise
    except InputError:  # A model without a head has states to capture, and no position that is read.
        return None
    errors = [float((scores - everywhere).norm()) for scores in alone]
    if min(errors) >= 1e-3 * float((everywhere - clean).norm()):
        return None
    return "first" if errors[0] <= errors[1] else "last"
