"""A second device, made of CPU tensors that refuse to meet others, as a GPU's do. Run this file to check placement."""

from collections import Counter

import tiny
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import claimcard as cc

_setup_privateuseone_for_python_backend()
DEVICE = torch.device("privateuseone:0")
aten = torch.ops.aten
MAY_MIX = {aten.copy_, aten._to_copy}
TAKE_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
uploads = Counter()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(
            cls,
            inner.shape,
            strides=inner.stride(),
            storage_offset=inner.storage_offset(),
            dtype=inner.dtype,
            device=DEVICE,
        )
        made.inner = inner
        return made

    def tolist(self):
        return self.inner.tolist()

    def __repr__(self):
        return f"OnDevice({self.inner})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def dispatch(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    is_there = any(isinstance(tensor, OnDevice) for tensor in tensors)
    target = kwargs.get("device")
    goes_there = is_there if target is None else target.type == DEVICE.type
    if not (is_there or goes_there):
        return func(*args, **kwargs)
    checked = [args[0], *args[2:3]] if func.overloadpacket in TAKE_INDICES else tensors
    strays = [
        each for each in checked if isinstance(each, torch.Tensor) and not isinstance(each, OnDevice) and each.ndim
    ]
    if is_there and strays and func.overloadpacket not in MAY_MIX:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
    if tensors and not is_there:
        uploads[tuple(tensors[0].shape)] += 1

    kwargs = kwargs if target is None else kwargs | {"device": torch.device("cpu")}
    inner_args, inner_kwargs = tree_map(lambda each: each.inner if isinstance(each, OnDevice) else each, (args, kwargs))
    result = func(*inner_args, **inner_kwargs)
    if func._schema.is_mutable:
        return kwargs.get("out", args[0])
    if not goes_there:
        return result
    result = tree_map(lambda each: OnDevice(each) if isinstance(each, torch.Tensor) else each, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if func.is_view else result


def placed(kind, **options):
    subject = tiny.subject(kind, **options)
    subject.module.set_attn_implementation("eager")
    for part in subject.module.modules():
        for name, weight in part._parameters.items():
            if weight is not None:
                part._parameters[name] = torch.nn.Parameter(OnDevice(weight.detach()), requires_grad=False)
        for name, buffer in part._buffers.items():
            part._buffers[name] = OnDevice(buffer)
    return subject


def check():
    data = tiny.taste_examples(16)
    for kind in ("llama", "bert"):
        there, here = placed(kind), tiny.subject(kind)
        found, expected = (cc.audit(subject, data) for subject in (there, here))
        assert not any("dropped" in note for note in found.notes), found.notes
        assert_close(*([site.effect.mean for site in card.sites] for card in (found, expected)), atol=1e-3, rtol=0)

    # Fifty subspaces go to the device in one piece, however many batches they serve.
    subject = placed("llama", batch_size=2)
    edits = [cc.Erase("model.layers.1@last", cc.Subspace.orthogonal(torch.randn(32, 3))) for _ in range(50)]
    uploads.clear()
    subject.run(["the soup was"] * 8, edits)
    assert sum(count for shape, count in uploads.items() if shape[-2:] == (32, 3)) <= 2, uploads  # And one to check.

    there, here = placed("llama"), tiny.subject("llama")
    to = "model.layers.2.self_attn/head=1/pattern"
    assert_close(*(each.capture(tiny.TEXTS, [to]) for each in (there, here)), atol=1e-4, rtol=0)
    assert_close(
        *(cc.scan(each, data, "mlps", to=to, pairs=4).cells[0][0].mean for each in (there, here)), atol=1e-3, rtol=0
    )
    patch = [cc.Patch("model.layers.1@last", donors=[1, 2, 3, 4, 0])]
    assert there.generate(tiny.TEXTS, patch, max_new_tokens=3) == here.generate(tiny.TEXTS, patch, max_new_tokens=3)


def from_list(values, device=None, make=torch.tensor, **options):
    """`torch.tensor` fills its result before any mode sees it, so it is made here and then moved."""
    made = make(values, **options)
    return made if device is None else made.to(device)


if __name__ == "__main__":
    torch.tensor = from_list
    with Factories():
        check()
