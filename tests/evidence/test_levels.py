"""How the score effects of several contrasts combine into one level, and one kind of use."""

from itertools import permutations
from types import SimpleNamespace

import pytest

from claimcard.evidence.options import Margins
from claimcard.evidence.verdict.levels import Level, effect_level, kind_of_use

# Bounds on R, whose margin is 0.2.
WITHIN, ACROSS, BEYOND = (0.0, 0.1), (0.1, 0.3), (0.3, 0.5)


def bounds(floor, ceiling):
    return SimpleNamespace(floor=floor, ceiling=ceiling)


def scale(r):
    return SimpleNamespace(m=bounds(0, 0), r=bounds(*r), r_for_clearance=bounds(*r))


def contrast(logit=BEYOND, probability=BEYOND, m=0.4, r=0.4, asymmetry=(0, 0)):
    scales = {"logit": scale(logit), "probability": scale(probability), "gain_free": None}
    return SimpleNamespace(sigma=1.0, m=m, r=r, asymmetry=bounds(*asymmetry), **scales)


def effects(*contrasts):
    return [
        SimpleNamespace(is_decision=False, decisive=order, total=500, fewest=500, groups=500)
        for order in permutations(contrasts)
    ]


@pytest.mark.parametrize(
    ("logit", "probability", "level"),
    [
        (WITHIN, WITHIN, Level.INSIDE),
        (ACROSS, WITHIN, Level.UNCLEAR),
        (WITHIN, ACROSS, Level.UNCLEAR),
        (BEYOND, ACROSS, Level.UNCLEAR),
        (BEYOND, WITHIN, Level.CONFIDENCE),
        (WITHIN, BEYOND, Level.USE),
    ],
)
def test_a_contrast_within_the_margins_never_outvotes_another(logit, probability, level):
    for effect in effects(contrast(WITHIN, WITHIN), contrast(logit, probability)):
        assert effect_level(effect, Margins()) is level


@pytest.mark.parametrize(
    ("contrasts", "verdict"),
    [
        ([contrast(m=0.1), contrast(m=0.2, r=0.2)], "used"),
        ([contrast(m=0.1), contrast(m=0.19, r=0.19)], "conditional"),  # The uniform effect is under half as large.
        ([contrast(asymmetry=(0.5, 0.7)), contrast(m=0.3, r=0.3)], "redundant"),
        ([contrast(asymmetry=(0.3, 0.7))], "used"),
    ],
)
def test_the_largest_contrasts_name_the_kind_of_use(contrasts, verdict):
    for effect in effects(*contrasts):
        assert kind_of_use(effect, Margins(), paired=True) == verdict
        assert kind_of_use(effect, Margins(), paired=False) != "redundant"
