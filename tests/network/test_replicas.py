"""An audit whose batches are sent to workers equals a local one."""

from collections import Counter

import pytest
import tiny
from workers import Workers

import claimcard as cc
from claimcard.evidence.options import AuditOptions
from claimcard.workflows.audit.procedure import run_audit

SUBJECTS = {
    "answers": lambda **options: tiny.subject("llama", **options),
    "encoder": lambda **options: tiny.subject("bert", **options),
    "replies": lambda **options: tiny.subject("gpt2", answers=None, generate=3, judge=len, batch_size=32, **options),
}


def counting(subject, tokens, name):
    """Count the tokens that reach the last block, without a hook, which would turn off the fast paths."""
    block = subject.module.get_submodule(subject.sites(tiny.TEXTS)[-1].path)
    forward = block.forward

    def counted(states, *args, **kwargs):
        tokens[name] += states.shape[:2].numel()
        return forward(states, *args, **kwargs)

    block.forward = counted
    return subject


@pytest.mark.parametrize("name", SUBJECTS)
def test_workers_run_all_of_an_audit_and_give_the_same_card(name):
    examples, tokens = tiny.taste_examples(70), Counter()
    expected = cc.audit(counting(SUBJECTS[name](), tokens, "alone"), examples)
    subject = counting(SUBJECTS[name](), tokens, "driver")
    workers = Workers(*(counting(SUBJECTS[name](), tokens, number) for number in range(3)))
    found = run_audit(subject, examples, AuditOptions.of(), workers)
    assert found.model_dump_json() == expected.model_dump_json()
    assert tokens["driver"] < 0.15 * tokens["alone"] < min(tokens[number] for number in range(3))


def test_workers_replies_are_kept_for_resuming(tmp_path):
    examples, build = tiny.taste_examples(70), SUBJECTS["replies"]
    whole, rest = Workers(build()), Workers(build())
    options = AuditOptions.of(sites=())
    expected = run_audit(build(), examples, options, whole)
    with pytest.raises(KeyboardInterrupt):
        run_audit(build(cache=tmp_path), examples, options, Workers(build(), fails_after=3))
    found = run_audit(build(cache=tmp_path), examples, options, rest)
    assert (found.model_dump_json(), len(rest.tasks)) == (expected.model_dump_json(), len(whole.tasks) - 3)
