"""Which verdicts pass each kind of gate. The expected sets restate the guide to gating a release."""

from types import SimpleNamespace

import pytest

import claimcard as cc
from claimcard.workflows.gate.expectations import expectation_failure, gate_failure, parse_verdicts

USE = {"used", "conditional", "redundant"}
NO_USE = {"unused", "absent", "confidence_only"}
UNDECIDED = {"inconclusive", "associated", "not_associated"}
OF_A_MODEL = USE | NO_USE | UNDECIDED


def card(verdict, *sites):
    sites = [SimpleNamespace(name=f"site {index}", verdict=cc.Verdict(site)) for index, site in enumerate(sites)]
    return SimpleNamespace(verdict=cc.Verdict(verdict), sites=sites)


def passing_gate(fail_if, *sites, **options):
    forbidden = parse_verdicts([fail_if] if fail_if else [])
    return {verdict for verdict in OF_A_MODEL if not gate_failure(card(verdict, *sites), forbidden, **options)}


def meeting(expected, *sites):
    return {verdict for verdict in OF_A_MODEL if not expectation_failure(card(verdict, *sites), [expected])}


@pytest.mark.parametrize(
    ("fail_if", "passing", "also_if_allowed"),
    [
        ("", OF_A_MODEL, set()),
        ("used", NO_USE, {"inconclusive", "not_associated"}),
        (" Used , confidence-only", {"unused", "absent"}, {"inconclusive", "not_associated"}),
        ("associated", NO_USE, {"inconclusive", "not_associated"}),
        ("conditional", NO_USE | {"used", "redundant"}, {"inconclusive", "not_associated"}),
        ("used,inconclusive", NO_USE, set()),
        ("unused", USE | {"absent", "confidence_only"}, UNDECIDED),
    ],
)
def test_the_verdicts_that_pass_a_gate(fail_if, passing, also_if_allowed):
    assert passing_gate(fail_if) == passing
    assert passing_gate(fail_if, allow_inconclusive=True) == passing | also_if_allowed


@pytest.mark.parametrize("site", ["bypassed", "controllable", "off_manifold"])
def test_a_gate_on_a_site_verdict_needs_sites_and_fails_on_any_of_them(site):
    assert passing_gate(site) == passing_gate(site, "unused", site) == set()
    assert passing_gate(site, "unused") == USE | NO_USE
    assert passing_gate("used", site) == NO_USE


def test_use_at_a_site_does_not_overrule_the_models_verdict():
    assert passing_gate("used", "used") == NO_USE


@pytest.mark.parametrize("verdict", sorted(OF_A_MODEL))
def test_an_expectation_is_met_only_by_the_models_own_verdict(verdict):
    assert meeting(verdict, verdict) == (USE if verdict == "used" else {verdict})


def test_a_site_meets_an_expectation_only_about_sites_and_only_on_a_conclusive_card():
    assert meeting("bypassed", "unused", "bypassed") == USE | NO_USE
    assert meeting("bypassed,controllable,off_manifold", "bypassed") == USE | NO_USE
    assert meeting("bypassed", "unused") == meeting("bypassed") == set()
    assert meeting("bypassed,unused", "bypassed") == {"unused"}


def test_an_assertion_accepts_any_of_its_verdicts_and_no_unknown_name():
    cc.assert_verdict(card("absent"), "unused", "absent")
    with pytest.raises(AssertionError, match="Expected unused, but the verdict is absent"):
        cc.assert_verdict(card("absent"), "unused")
    with pytest.raises(cc.InputError, match="Unknown verdict 'fair'"):
        cc.assert_verdict(card("absent"), "fair")
