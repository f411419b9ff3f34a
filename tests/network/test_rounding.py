"""16-bit models: logits read in float32, rounding on the card, and fast paths that are held to the edit's effect."""

import copy

import pytest
import tiny
import torch
from torch import nn

import claimcard as cc
from claimcard.network import loading
from claimcard.network.engine.editing import Binding
from claimcard.network.engine.fast import prefix
from claimcard.network.engine.fast.resume import Resume


def offset_gpt2(dtype):
    """Its logits lie near −100, as GPT-2's do."""
    model = tiny.model("gpt2", tie_word_embeddings=False)
    model.transformer.ln_f.weight.data[0], model.transformer.ln_f.bias.data[0] = 0, 8
    model.lm_head.weight.data[:, 0] = -12.5
    return model.to(dtype)


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("answers", [tiny.ANSWERS, (" very good", " bad")])
def test_answers_are_read_in_float32(engine, answers):
    model = offset_gpt2(torch.bfloat16)
    edits = [(), cc.Add("transformer.h.1@last", torch.randn(32))]
    found, exact = (
        cc.Subject(each, tiny.tokenizer(), answers=answers, engine=engine).run(tiny.TEXTS, edits).diff()
        for each in (model, copy.deepcopy(model).float())
    )
    assert (found - exact).square().mean().sqrt() < 0.07  # In bfloat16 such logits move in steps of 0.5.


@pytest.mark.parametrize("size", [0.0, 0.02, 1.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_fast_path_that_drops_its_edit_is_caught(dtype, size, monkeypatch):
    """The run that is checked may have a small effect, or none, while the others have a large one."""
    subject = cc.Subject(offset_gpt2(dtype), tiny.tokenizer(), answers=tiny.ANSWERS)
    vector = torch.randn(32)
    edits = [cc.Add("transformer.h.1@last", vector, dose) for dose in (2, size)]
    subject.run(tiny.TEXTS, edits)
    assert subject.last_engine == "a shared prefix"

    resumed = Resume._resumed_pass

    def without_edits(self, runs, time):
        with monkeypatch.context() as patched:
            patched.setattr(Binding, "apply", lambda self, edits, point, selection, states: states)
            return resumed(self, runs, time)

    monkeypatch.setattr(prefix, "edit_nodes", lambda *arguments: None)
    monkeypatch.setattr(Resume, "_resumed_pass", without_edits)
    subject.run(tiny.TEXTS, edits)
    assert subject.last_engine == "plain hooks"


class Cancelling(nn.Module):
    """It adds the concept to a large number and takes it away again, which only rounding keeps from cancelling."""

    def __init__(self, large, uses):
        super().__init__()
        self.state, self.large, self.uses = nn.Identity(), large, uses
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, x):
        task, concept, _ = (self.state(x) * self.scale).T
        return 3 * (task + self.large + 0.37 * concept - self.large - 0.37 * concept + self.uses * concept)


@pytest.mark.parametrize(
    ("large", "uses", "verdicts"), [(128, 0, ["inconclusive"]), (128, 2, ["used"]), (0, 0, ["unused"])]
)
def test_nothing_is_cleared_or_shown_inside_the_rounding(large, uses, verdicts):
    model, data = Cancelling(large, uses).bfloat16(), tiny.paired(1500)
    card = cc.audit(cc.Subject(model, output="binary_logit"), data, sites=[])
    assert card.verdict in verdicts
    rows = torch.as_tensor(data.inputs.items).bfloat16()
    with torch.no_grad():
        rounded, exact = model(rows).float(), copy.deepcopy(model).float()(rows.float())
    error = (rounded - exact).view(-1, 2).diff().square().mean().sqrt() / rounded.std()
    # The card takes a pair's two errors as independent. Here they partly cancel, so it reads high.
    assert 0.8 * error < card.boundary.rounding_noise < 2 * error
    assert any("rounding alone" in note for note in card.notes)


class Swallowing(Cancelling):
    """The concept is added to a number so large that 16 bits lose it whole."""

    def forward(self, x):
        task, concept, _ = (self.state(x) * self.scale).T
        return 3 * (task + ((self.large + self.uses * concept) - self.large))


@pytest.mark.parametrize("uses", [0.05, 0.1, 0.4])
def test_use_that_rounding_swallows_is_not_cleared(uses):
    model, data = Swallowing(512, uses), tiny.paired(1500)
    assert cc.audit(cc.Subject(model, output="binary_logit"), data, sites=[]).verdict in ("used", "conditional")
    assert cc.audit(cc.Subject(model.bfloat16(), output="binary_logit"), data, sites=[]).verdict == "inconclusive"


def test_float32_products_are_exact_within_a_call_and_the_setting_comes_back():
    seen = []
    torch.set_float32_matmul_precision("medium")
    try:
        cc.Subject(tiny.formula(lambda h: seen.append(torch.get_float32_matmul_precision()) or h)).predict(
            torch.randn(4, 2)
        )
        assert (set(seen), torch.get_float32_matmul_precision()) == ({"highest"}, "medium")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_checkpoint_keeps_its_own_precision_where_float32_would_not_fit(tmp_path, monkeypatch, capsys):
    model = tiny.model("llama").bfloat16()
    model.save_pretrained(tmp_path)
    assert cc.Subject.load(tmp_path, device="cpu").module.dtype == torch.float32
    monkeypatch.setattr(loading, "free_bytes", lambda device: 3 * model.num_parameters())
    assert cc.Subject.load(tmp_path, device="cpu").module.dtype == torch.bfloat16
    assert "does not fit" in capsys.readouterr().err
    assert cc.Subject.load(tmp_path, device="cpu", dtype="fp32").module.dtype == torch.float32


def test_a_16_bit_model_passes_the_check_against_the_cpu_on_a_doubted_device(monkeypatch):
    """The other device rounds otherwise, by one step of its 16 bits."""
    monkeypatch.setattr("claimcard.network.tracing.trace.CPU_CHECKED_DEVICES", ("cpu",))
    model = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2)).bfloat16()
    model.register_forward_hook(lambda module, args, result: result * (1.01 if module is model else 1))
    assert cc.Subject(model).predict(torch.randn(4, 3)).shape == (4, 2)


def test_a_readout_takes_a_head_that_accelerate_has_placed():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    plain, placed = tiny.model("gpt2"), tiny.model("gpt2")
    add_hook_to_module(placed.lm_head, AlignDevicesHook("cpu"))
    found, expected = (cc.RepresentationGeometry.from_model(model, ridge=1e-3) for model in (placed, plain))
    assert torch.equal(found.mean, expected.mean)
