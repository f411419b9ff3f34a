"""The benchmark's edit, implemented with each library that claimcard is compared with.

Each implementation receives its own copy of the model, and returns a function that erases one direction.
"""

import torch
from workloads import TOKENS


def _options(work):
    return {"logits_to_keep": 1, "use_cache": False} if work.kind == "causal" else {}


def hooks(work, model, inputs):
    def run(direction):
        with model.get_submodule(work.path).register_forward_hook(lambda _, args, state: work.erased(state, direction)):
            return model(inputs, **_options(work)).logits

    return run


def _bridge(work, model):
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(work.model, hf_model=model, device=model.device)


def lens(work, model, inputs):
    bridge = _bridge(work, model)

    def run(direction):
        edit = (f"blocks.{work.block}.hook_out", lambda state, hook: work.erased(state, direction))
        return bridge.run_with_hooks(inputs, fwd_hooks=[edit], **_options(work))

    return run


def lens_from_layer(work, model, inputs):
    bridge, name = _bridge(work, model), f"blocks.{work.block}.hook_out"
    state = bridge.run_with_cache(inputs, names_filter=name)[1][name]
    return lambda direction: bridge(work.erased(state, direction), start_at_layer=work.block + 1, **_options(work))


def lens_from_cache(work, model, inputs):
    if work.kind != "causal":
        raise NotImplementedError("only a causal model has a key-value cache")
    bridge, start = _bridge(work, model), work.position % TOKENS
    _, cache = bridge(inputs[:, :start], return_type="logits_and_cache")

    def run(direction):
        def edit(state, hook):
            return torch.cat([state[:, :1] - (state[:, :1] @ direction)[..., None] * direction, state[:, 1:]], 1)

        edits = [(f"blocks.{work.block}.hook_out", edit)]
        logits = bridge.run_with_hooks(inputs[:, start:], fwd_hooks=edits, past_key_values=cache, logits_to_keep=1)
        cache.crop(start - TOKENS)
        return logits

    return run


def _envoy(wrapped, path):
    for part in path.split("."):
        wrapped = wrapped[int(part)] if part.isdecimal() else getattr(wrapped, part)
    return wrapped


def nnsight(work, model, inputs):
    from nnsight import NNsight

    wrapped = NNsight(model)
    block = _envoy(wrapped, work.path)

    def run(direction):
        with wrapped.trace(inputs, **_options(work)):
            block.output = work.erased(block.output, direction)
            logits = wrapped.output.logits.save()
        return logits  # noqa: RET504 - a trace cannot be returned from

    return run


def nnsight_skipping(work, model, inputs):
    from nnsight import NNsight

    wrapped, kind = NNsight(model), type(model.get_submodule(work.path))
    *earlier, block = [_envoy(wrapped, name) for name, part in model.named_modules() if type(part) is kind][
        : work.block + 1
    ]
    with wrapped.trace(inputs, **_options(work)):
        state = block.output.save()

    def run(direction):
        with wrapped.trace(inputs, **_options(work)):
            for skipped in earlier:
                skipped.skip(state)
            block.skip(work.erased(state, direction))
            logits = wrapped.output.logits.save()
        return logits  # noqa: RET504

    return run


def pyvene(work, model, inputs):
    import pyvene as pv

    current = {}

    class Erase(pv.ConstantSourceIntervention):
        def forward(self, base, source=None, subspaces=None, **kwargs):
            return work.erased(base, current["direction"])

    parts = "".join(f"[{part}]" if part.isdecimal() else f".{part}" for part in work.path.split("."))
    wrapped = pv.IntervenableModel(
        {"component": f"{parts[1:]}.output", "intervention": Erase(keep_last_dim=True)}, model=model
    )
    base = {"pixel_values" if work.kind == "image" else "input_ids": inputs}
    if work.kind == "causal":  # pyvene forwards only tensors with a batch axis, so a hook restricts the head instead.
        model.lm_head.register_forward_pre_hook(lambda _, args: args[0][:, -1:])

    def run(direction):
        current["direction"] = direction
        return wrapped(base)[1].logits

    return run


FULL_PASS = {"plain hooks": hooks, "TransformerLens": lens, "nnsight": nnsight, "pyvene": pyvene}
RESUMING = {
    "TransformerLens, start_at_layer": lens_from_layer,
    "TransformerLens, key-value cache": lens_from_cache,
    "nnsight, skip": nnsight_skipping,
}
