"""Every public call documents its arguments and its result, with an example that runs."""

import doctest
import enum
import inspect
import re

import numpy as np
import pytest
import tiny
import torch
from pydantic import BaseModel

import claimcard as cc


def public_calls():
    """Functions, the classes that users construct, and the public methods that we wrote for any class."""
    calls = {}
    for name in cc.__all__:
        value = getattr(cc, name)
        calls[name] = value
        for member, method in inspect.getmembers(value, inspect.isroutine) if inspect.isclass(value) else ():
            is_ours = getattr(method, "__module__", None) and method.__module__.startswith("claimcard")
            if is_ours and not member.startswith(("_", "model_")):
                calls.setdefault(method.__qualname__, method)
    return calls


CALLS = public_calls()


def readers_own():
    """What the reference's first page says that its examples may use."""
    generator = torch.Generator().manual_seed(0)
    scanner = torch.arange(400) % 2
    inputs = torch.column_stack([torch.randn(200, 3, generator=generator).repeat_interleave(2, 0), scanner])
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(30):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), (inputs[:, 0] + 2 * scanner > 1).long()).backward()
        optimiser.step()
    return {
        "cc": cc,
        "np": np,
        "torch": torch,
        "model": model.eval(),
        "inputs": inputs,
        "scanner": scanner,
        "examples": cc.Examples(inputs, scanner, pair=torch.arange(400) // 2, name="scanner"),
        "language_model": tiny.subject("gpt2"),
        "sentences": tiny.taste_examples(40),
    }


def is_only_returned(value):
    """A record that users get and never build. It describes its fields, and the call that gives it has the example."""
    is_record = inspect.isclass(value) and issubclass(value, BaseModel | enum.Enum | Exception)
    return is_record and value is not cc.Margins


@pytest.mark.parametrize("name", CALLS)
def test_each_argument_and_the_result_are_described(name):
    call, text = CALLS[name], inspect.getdoc(CALLS[name]) or ""
    assert text
    if is_only_returned(call):
        return
    signature = inspect.signature(call)
    described = re.findall(r"^    \**(\w+): ", text, re.MULTILINE)
    assert [each for each in signature.parameters if each not in (*described, "self") and each[0] != "_"] == []
    if not inspect.isclass(call) and signature.return_annotation not in (None, "None"):
        assert "Returns:" in text or "Yields:" in text
    assert ">>> " in text


@pytest.mark.parametrize("name", [name for name, call in CALLS.items() if ">>> " in (inspect.getdoc(call) or "")])
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(CALLS[name]), readers_own(), name, None, 0)
    failures = []
    doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(example, out=failures.append)
    assert not failures, "".join(failures)
