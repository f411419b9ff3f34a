"""An audit whose batches are sent to workers equals a local one. These workers are in this process, behind pickle."""

import pickle
from collections import Counter
from itertools import cycle

import pytest
import tiny

import claimcard as cc
from claimcard.evidence.options import AuditOptions
from claimcard.workflows.audit.procedure import run_audit

SUBJECTS = {
    "answers": lambda **options: tiny.subject("llama", **options),
    "encoder": lambda **options: tiny.subject("bert", **options),
    "replies": lambda **options: tiny.subject("gpt2", answers=None, generate=3, judge=len, batch_size=32, **options),
}


def sent(value):
    return pickle.loads(pickle.dumps(value))


def counting(subject, tokens, name):
    """Count the tokens that reach the last block, without a hook, which would turn off the fast paths."""
    block = subject.module.get_submodule(subject.sites(tiny.TEXTS)[-1].path)
    forward = block.forward

    def counted(states, *args, **kwargs):
        tokens[name] += states.shape[:2].numel()
        return forward(states, *args, **kwargs)

    block.forward = counted
    return subject


class Workers:
    count = 3

    def __init__(self, build, tokens, fails_after=None):
        self.interfaces = [counting(build(), tokens, number).interface for number in range(self.count)]
        self.turns = cycle(range(self.count))
        self.tasks = 0
        self.fails_after = fails_after

    def share(self, build):
        return [sent(build)(interface) for interface in self.interfaces]

    def __call__(self, tasks, state=None):
        for task in tasks:
            if self.tasks == self.fails_after:
                raise KeyboardInterrupt
            self.tasks += 1
            yield sent(sent(task)((state or self.interfaces)[next(self.turns)]))


@pytest.mark.parametrize("name", SUBJECTS)
def test_workers_run_all_of_an_audit_and_give_the_same_card(name):
    examples, tokens = tiny.taste_examples(70), Counter()
    expected = cc.audit(counting(SUBJECTS[name](), tokens, "alone"), examples)
    subject = counting(SUBJECTS[name](), tokens, "driver")
    found = run_audit(subject, examples, AuditOptions.of(), Workers(SUBJECTS[name], tokens))
    assert found.model_dump_json() == expected.model_dump_json()
    assert tokens["driver"] < 0.15 * tokens["alone"] < min(tokens[number] for number in range(3))


def test_workers_replies_are_kept_for_resuming(tmp_path):
    examples, build = tiny.taste_examples(70), SUBJECTS["replies"]
    whole, rest = Workers(build, Counter()), Workers(build, Counter())
    options = AuditOptions.of(sites=())
    expected = run_audit(build(), examples, options, whole)
    with pytest.raises(KeyboardInterrupt):
        run_audit(build(cache=tmp_path), examples, options, Workers(build, Counter(), fails_after=3))
    found = run_audit(build(cache=tmp_path), examples, options, rest)
    assert (found.model_dump_json(), rest.tasks) == (expected.model_dump_json(), whole.tasks - 3)
