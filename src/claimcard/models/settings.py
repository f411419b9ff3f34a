"""Refusing settings of a `Subject` that are not valid, or that do not fit its model."""

import math
from numbers import Integral, Real
from typing import Any

from claimcard.core.choices import ENGINES
from claimcard.core.errors import InputError, listing
from claimcard.core.outputs import OUTPUT_KINDS
from claimcard.models.interface import Interface, is_processor

MOST_SAMPLES = 1000


def check_answers_given(answers: Any) -> None:
    if isinstance(answers, str) or not all(isinstance(each, str | int) and each != "" for each in answers or ()):
        raise InputError(
            f"answers is {answers!r:.80}. Pass several texts or token ids, such as (' is', ' are'). Answers for each "
            "example go to Examples."
        )


def check_settings(interface: Interface, output: str | None, judge: Any) -> None:
    is_for_language = interface.tokenizer is not None or interface.answers or interface.chat
    if interface.is_predictor and is_for_language:
        raise InputError(
            "A tokenizer, answers and chat are for a PyTorch language model. This model is given the texts "
            "themselves, so leave them out."
        )
    if interface.truncate is not None or interface.chat_template_kwargs:
        _check_tokenizing(interface)
    if output not in (None, *OUTPUT_KINDS):
        raise InputError(f"Unknown output kind {output!r}. Use one of {listing(OUTPUT_KINDS)}.")
    if interface.batch_size is not None and interface.batch_size < 1:
        raise InputError(f"batch_size is {interface.batch_size}. Give 1 or more.")
    if interface.engine not in ENGINES:
        raise InputError(f"Unknown engine {interface.engine!r}. Use 'auto' or 'plain'.")
    if interface.memory is not None and not (isinstance(interface.memory, Real) and 0 < interface.memory < math.inf):
        raise InputError(f"memory is {interface.memory!r}. Give a positive number of gigabytes.")
    if judge is not None or interface.generate is not None or interface.temperature or interface.samples is not None:
        _check_writing(interface, output, judge)


def _check_tokenizing(interface: Interface) -> None:
    length = interface.truncate
    if length is not None and (not isinstance(length, Integral) or isinstance(length, bool) or length < 1):
        raise InputError(f"truncate is {length!r}. Give the number of tokens to keep, such as 512.")
    has_own_preprocess = interface.preprocess is not None and not is_processor(interface.preprocess)
    takes_length = interface.is_predictor and interface.module.adapter.truncates and length
    if has_own_preprocess or (interface.is_predictor and not takes_length):
        name = "chat_template_kwargs" if length is None else "truncate"
        raise InputError(
            f"{name} is passed to a tokenizer, and here your own code prepares the inputs. Apply it in that code, and "
            f"leave out {name}."
        )


def _check_writing(interface: Interface, output: str | None, judge: Any) -> None:
    if not (callable(judge) or (isinstance(judge, str) and judge)):
        raise InputError("Written replies need a judge (--judge): a function of the reply, or a classifier's name.")
    if not isinstance(interface.generate, Integral) or isinstance(interface.generate, bool) or interface.generate < 1:
        raise InputError("Say how many tokens a reply may have, as in generate=32 (--generate 32).")
    if interface.is_predictor:
        raise InputError("Only a Hugging Face causal language model can generate. Leave out generate and judge.")
    if interface.answers or interface.score or output not in (None, "value"):
        raise InputError("The judge's score is the outcome, and is a value. Leave out answers, score and output.")
    if not (isinstance(interface.temperature, Real) and 0 <= interface.temperature < math.inf):
        raise InputError(f"temperature is {interface.temperature!r}. Give 0 for greedy replies, or more to sample.")
    if interface.samples is not None and not interface.temperature:
        raise InputError("Greedy replies are the same each time. Give a temperature, or leave out samples.")
    samples = interface.samples
    if samples is not None and not (isinstance(samples, Integral) and 2 <= samples <= MOST_SAMPLES):
        raise InputError(
            f"samples is {samples!r}. Give 2 or more, to tell an effect from chance, and at most {MOST_SAMPLES:,}."
        )
