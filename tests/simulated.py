"""A second device, made of CPU tensors that refuse to meet others, as a GPU's do. Run this file to check placement."""

import sys
from collections import Counter

import capabilities
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import claimcard as cc

_setup_privateuseone_for_python_backend(rename="simulated")
DEVICE = torch.device("simulated:0")
aten = torch.ops.aten
MAY_MIX = {aten.copy_, aten._to_copy}
TAKE_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
RETURN_TO_HOST = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.is_nonzero}
uploads = Counter()
waits = Counter()  # The operations at which a GPU's host would wait for all queued work.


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
        waits["tolist"] += 1
        return self.inner.tolist()

    def new_tensor(self, values):
        return from_list(values, DEVICE, dtype=self.dtype)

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
    is_blocking_upload = tensors and not is_there and not kwargs.get("non_blocking")
    indices = [each for each in args[1] if each is not None] if func.overloadpacket in TAKE_INDICES else []
    has_slow_index = any(each.dtype == torch.bool or not isinstance(each, OnDevice) for each in indices)
    if is_blocking_upload or has_slow_index or not goes_there or func.overloadpacket in RETURN_TO_HOST:
        waits[str(func)] += 1

    kwargs = kwargs if target is None else kwargs | {"device": torch.device("cpu")}
    inner_args, inner_kwargs = tree_map(lambda each: each.inner if isinstance(each, OnDevice) else each, (args, kwargs))
    result = func(*inner_args, **inner_kwargs)
    if func._schema.is_mutable:
        return kwargs.get("out", args[0]) if func._schema.returns else None
    if not goes_there:
        return result
    result = tree_map(lambda each: OnDevice(each) if isinstance(each, torch.Tensor) else each, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if func.is_view else result


def place(module):
    if hasattr(module, "set_attn_implementation"):
        module.set_attn_implementation("eager")
    moved = {}  # Tied weights stay tied.
    for part in module.modules():
        for name, weight in part._parameters.items():
            if weight is not None:
                part._parameters[name] = moved.setdefault(weight, torch.nn.Parameter(OnDevice(weight.detach())))
        for name, buffer in part._buffers.items():
            part._buffers[name] = None if buffer is None else OnDevice(buffer)


def check_transfers():
    # Fifty subspaces go to the device in one piece, however many batches they serve.
    subject = capabilities.subject(place, batch_size=2)
    edits = [cc.Erase("model.layers.1@last", cc.Subspace.orthogonal(torch.randn(32, 3))) for _ in range(50)]
    uploads.clear()
    subject.run(["the soup was"] * 8, edits)
    assert sum(count for shape, count in uploads.items() if shape[-2:] == (32, 3)) <= 2, uploads  # And one to check.

    # Ten times the edits make the host wait no more often.
    for kind, position in (("llama", "last"), ("llama", "all"), ("bert", "first")):
        counts = []
        for copies in (4, 40):
            torch.manual_seed(0)
            runs = capabilities.edits(f"{tiny.block(kind, 1)}@{position}") * copies
            subject = capabilities.subject(place, kind)
            waits.clear()
            subject.run(tiny.TEXTS, runs)
            counts.append(Counter(waits))
        assert counts[0] and counts[1] == counts[0], (kind, position, counts)


def from_list(values, device=None, make=torch.tensor, **options):
    """`torch.tensor` fills its result before any mode sees it, so it is made here and then moved."""
    made = make(values, **options)
    return made if device is None else made.to(device)


if __name__ == "__main__":
    torch.tensor = from_list
    with Factories():
        for name in sys.argv[1:] or sorted(capabilities.CAPABILITIES.keys() - {"readout"}):  # It needs plain weights.
            capabilities.compare(name, place)
        check_transfers()
