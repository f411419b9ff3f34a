from collections import namedtuple

import pytest
import torch
from hypothesis import given, strategies as st

import claimcard as cc
from claimcard.network.tensors import Layout, first_tensor, with_first_tensor

index = st.none() | st.integers(0, 40)


@given(
    st.sampled_from(["", "encoder.0", "transformer.h.11.attn"]),
    st.sampled_from(["input", "output"]),
    index,
    st.none() | st.integers(-3, 3),
    st.none() | st.integers(-9, 9) | st.sampled_from(["first", "last", "all", "diff", "mask"]),
    index,
)
def test_text_form_round_trips(path, io, call, axis, position, head):
    site = cc.Site(path, io=io, call=call, axis=axis, position=position, head=head)
    assert cc.Site.parse(str(site)) == site


def test_text_form_is_the_documented_one():
    assert str(cc.Site("a.b", io="input", call=1, position=-2, head=3)) == "a.b:input#1@-2/head=3"
    assert str(cc.Site("a.b")) == "a.b"


@pytest.mark.parametrize("text", ["a@-middle", "a:inside", "a#x", "a/head", "a@last@first"])
def test_bad_text_is_refused(text):
    with pytest.raises(cc.InputError, match=r"Write path|Use an index"):
        cc.Site.parse(text)


def test_only_the_first_tensor_is_replaced():
    old, other, new = torch.zeros(1), torch.ones(1), torch.full((1,), 2.0)
    pair = namedtuple("pair", "a b")
    for value in (old, (None, old, other), [old], pair(old, other), {"x": None, "y": old}, ((), {"h": old})):
        changed = with_first_tensor(value, new)
        assert (first_tensor(value), first_tensor(changed), type(changed)) == (old, new, type(value))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_writing_copies_and_keeps_the_memory_order(memory_format):
    activation = torch.randn(2, 3, 4, 5).contiguous(memory_format=memory_format)
    expected = activation.clone()
    expected[:, :, 1, 2] = 7
    written = Layout(0, 1, slice(None), True).write(activation, slice(7, 8), torch.full((2, 1, 3), 7.0))
    assert torch.equal(written, expected)
    assert written.stride() == activation.stride()
    assert not torch.equal(activation, expected)
