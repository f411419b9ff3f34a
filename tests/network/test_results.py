"""What a model returns, and what happens when the user's code fails."""

import sys
from collections import namedtuple

import pytest
import tiny
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import claimcard as cc
from claimcard.core.errors import ModelError

ROWS = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
Both = namedtuple("Both", ["auxiliary", "final"])
Inception = namedtuple("Inception", ["aux_logits", "logits"])


@pytest.mark.parametrize(
    ("returns", "choice"),
    [
        (lambda h: [-h, h], "result[1]"),
        (lambda h: (-h[:, :2], h), "result[1]"),
        (lambda h: (h.sum(), -h, h), "result[2]"),
        (lambda h: ([-h, 2 * h], h), "result[1]"),
        (lambda h: (-h, {"final": h}), "result[1]['final']"),
        (lambda h: Both(-h, h), "result.final"),
        (lambda h: {"logits": [-h, h]}, "result['logits'][1]"),
        (lambda h: {"out": (-h, h)}, "result['out'][1]"),
    ],
)
def test_several_sets_of_scores_are_refused_with_a_remedy_that_works(returns, choice):
    with pytest.raises(cc.InputError, match="several tensors") as refusal:
        cc.Subject(tiny.formula(returns)).predict(ROWS)
    assert f"score=lambda result: {choice})" in str(refusal.value)
    assert_close(cc.Subject(tiny.formula(returns), score=eval(f"lambda result: {choice}")).predict(ROWS), ROWS)


def test_an_audit_does_not_clear_a_model_on_its_auxiliary_logits():
    with pytest.raises(cc.InputError, match="score="):
        cc.audit(tiny.formula(lambda h: [h[:, 0], h[:, 1]]), tiny.paired(20))


@pytest.mark.parametrize(
    "returns",
    [
        lambda h: (h, h.sum()),
        lambda h: (h.sum(), h),
        lambda h: (h.argmax(1), h),
        lambda h: (h, None, transformers.DynamicCache()),
        lambda h: (h, ((torch.ones(len(h), 2, 5, 4),) * 2,)),
        lambda h: (h, (torch.ones(1, len(h), 8),) * 2),
        lambda h: Inception(-h, h),
        lambda h: {"aux_logits": -h, "logits": h},
    ],
)
@pytest.mark.parametrize("batch_size", [None, 1])
def test_logits_beside_what_cannot_be_scores_are_read(returns, batch_size):
    assert_close(cc.Subject(tiny.formula(returns), batch_size=batch_size).predict(ROWS), ROWS)


def test_a_hugging_face_tuple_is_read_at_its_logits():
    """The encoder's states follow the logits, and for a text of one token their shapes are alike."""
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=tiny.VOCABULARY, **sizes)).eval()
    subject, texts = cc.Subject(model, tiny.tokenizer(), answers=("good", "bad")), ["soup", "tea", "a pie"]
    expected = subject.predict(texts)
    with model.register_forward_pre_hook(lambda _, args, kw: (args, kw | {"return_dict": False}), with_kwargs=True):
        assert_close(subject.predict(texts), expected)


@pytest.mark.parametrize("answers", [("good", "bad"), (0, 1)])
def test_answers_on_a_text_classifier_are_refused(answers):
    with pytest.raises(cc.InputError, match=r"classifier.*LABEL_0.*--answer"):
        tiny.subject("bert", answers=answers)
    with pytest.raises(cc.InputError, match="classifier"):
        tiny.subject("bert").configured(answers=answers)
    with pytest.raises(cc.InputError, match="classifier"):
        tiny.subject("masked", answers=answers).sibling(tiny.model("bert"))


def test_numbers_pick_the_classes_of_a_model_that_reads_no_text():
    images = tiny.inputs("resnet")
    assert_close(tiny.subject("resnet", answers=(2, 0)).predict(images), tiny.model("resnet")(images).logits[:, [2, 0]])
    with pytest.raises(cc.InputError, match="classifier"):
        tiny.subject("resnet", answers=(0, 3))
    with pytest.raises(cc.InputError, match="only 2 outputs"):
        cc.Subject(nn.Linear(3, 2), answers=(0, 5)).predict(ROWS)


class Stop(BaseException):
    pass


FAILURES = [SystemExit(0), SystemExit("no weights"), EOFError(), BrokenPipeError(), Stop()]


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("error", FAILURES, ids=repr)
def test_a_failure_in_the_model_or_its_score_is_the_users(error):
    fails_when_edited = tiny.formula(lambda h: raising(error)() if h.max() > 50 else h)
    for run in (
        lambda: cc.Subject(tiny.formula(raising(error))).predict(ROWS),
        lambda: cc.Subject(nn.Identity(), score=raising(error)).predict(ROWS),
        lambda: cc.Subject(fails_when_edited).run(ROWS, [cc.Add("state", torch.ones(3), 100)] * 2),
        lambda: cc.Subject(fails_when_edited, engine="plain").run(ROWS, [cc.Add("state", torch.ones(3), 100)]),
    ):
        with pytest.raises(ModelError) as reported:
            run()
        assert reported.value.__cause__ is error


def test_an_interruption_passes_through():
    with pytest.raises(KeyboardInterrupt):
        cc.Subject(tiny.formula(raising(KeyboardInterrupt()))).predict(ROWS)


@pytest.mark.parametrize("line", ["sys.exit()", "raise EOFError"])
@pytest.mark.parametrize(("indent", "message"), [("", "Importing"), ("    ", "Calling")])
def test_a_failure_in_a_file_or_its_function_is_the_users(tmp_path, line, indent, message):
    (tmp_path / "m.py").write_text(f"import sys\ndef build():\n    pass\n{indent}{line}\n")
    with pytest.raises(ModelError, match=message):
        cc.Subject.load(f"{tmp_path / 'm.py'}:build")


def test_an_exit_while_the_readout_is_verified_is_the_users():
    model = tiny.model("llama")
    model.model.layers[0].register_forward_hook(lambda *_: sys.exit())
    with pytest.raises(ModelError, match=r"sys\.exit"):
        cc.RepresentationGeometry.from_model(model, tiny.tokenizer(), verify=True)
