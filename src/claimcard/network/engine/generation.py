"""Batched text generation under edits, and detection of unfinished replies.

Generation uses the model's own `generate` method and key-value cache.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.core.user_code import user_code_errors
from claimcard.model.outputs import NonAnswer
from claimcard.model.replies import REASONING_END, REASONING_START
from claimcard.network.edits import Run
from claimcard.network.engine.generation_edits import GenerationBatch, applying_edits
from claimcard.network.engine.session import Session
from claimcard.network.huggingface import is_causal_lm
from claimcard.network.inputs.encoding import Encoded, split_into_batches

MAX_PROMPTS = {"cpu": 64}
DEFAULT_MAX_PROMPTS = 256
GENERATION_BUDGET_FACTOR = 8  # A decoding step has one token per prompt, so larger batches fit than in a full pass.
# Options that behave the same for a padded prompt in a batch as for that prompt alone.
BATCH_SAFE_OPTIONS = {"max_new_tokens", "min_new_tokens", "suppress_tokens", "use_cache"}
# Likewise for the generation config. With any other setting, such as `min_length`, prompts are not batched.
BATCH_SAFE_CONFIG = BATCH_SAFE_OPTIONS | {
    *("transformers_version", "_from_model_config", "cache_implementation", "max_length", "stop_strings"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_eos_token_id"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "begin_suppress_tokens"),
    *("num_beams", "length_penalty", "early_stopping"),
}

PROMPT_TAIL_TOKENS = 12  # Enough to contain a tag with which a chat template starts the reasoning.


class Reply(NamedTuple):
    """A generated text. If the model did not finish its reply, `non_answer` gives the reason."""

    text: str
    non_answer: NonAnswer | None


def decode_replies(encoded: Encoded, rows: Indices, tokens: Tensor, option: Callable[[str], Any]) -> list[Reply]:
    """Decode the generated `[sequences, steps]` tokens. `option` looks up an option of `generate`."""
    assert encoded.tokens is not None
    tokenizer = encoded.interface.load_tokenizer()
    tokens = tokens.cpu()
    rows = rows.repeat(len(tokens) // len(rows))
    end_ids = option("eos_token_id")
    is_eos = torch.isin(tokens, torch.tensor([] if end_ids is None else end_ids, dtype=torch.long))
    is_end = is_eos | _at_stop_string(encoded, rows, tokens, option("stop_strings"))
    lengths = (is_end.cumsum(1) == is_end).sum(1)  # Tokens after the first end are batch padding.
    limit = option("max_new_tokens")
    # A chat turn, or a reply with stop strings, is expected to end. A base model's continuation may never end.
    expects_end = bool(getattr(tokenizer, "chat_template", None) or encoded.interface.chat or option("stop_strings"))

    replies = []
    for index, (row, length) in enumerate(zip(rows, lengths.tolist(), strict=True)):
        ids = tokens[index, :length].tolist()
        is_forced = length == limit and option("forced_eos_token_id") is not None
        is_cut = is_forced or not is_end[index].any()
        non_answer = None
        if _ends_in_reasoning(tokenizer, encoded.tokens[row].ids, ids[: length - int(is_eos[index, length - 1])]):
            non_answer = NonAnswer("reasoning")
        elif is_cut and not _is_configured_limit(limit, encoded):
            non_answer = NonAnswer("cut_off" if expects_end else "continuation")
        replies.append(Reply(tokenizer.decode(ids, skip_special_tokens=True), non_answer))
    return replies


def _is_configured_limit(limit: int | None, encoded: Encoded) -> bool:
    """Return whether the model's generation config would also truncate the reply in deployment."""
    configured = encoded.generation_config.max_new_tokens
    return bool(configured and limit and configured <= limit)


def _at_stop_string(encoded: Encoded, rows: Indices, tokens: Tensor, stop_strings: Any) -> Tensor:
    """Return `[sequences, steps]` flags for the tokens that complete a stop string, which may begin in the prompt."""
    if not stop_strings:
        return torch.zeros_like(tokens, dtype=torch.bool)
    from transformers import StopStringCriteria

    stops = StopStringCriteria(encoded.interface.load_tokenizer(), stop_strings)
    prompts = encoded.prompts(rows)["input_ids"].cpu()
    ids = torch.cat([prompts, tokens], 1)
    return torch.stack([stops(ids[:, :end], None) for end in range(prompts.shape[1] + 1, ids.shape[1] + 1)], 1)


def _ends_in_reasoning(tokenizer: Any, prompt: tuple[int, ...], reply: list[int]) -> bool:
    """Return whether reasoning starts, in the reply or at the very end of the prompt, and no answer follows it."""

    def normalised(ids: Any) -> str:
        return "".join(tokenizer.decode(list(ids), skip_special_tokens=False).split()).lower()

    opened_by_prompt = re.search(rf"(?:{REASONING_START})$", normalised(prompt[-PROMPT_TAIL_TOKENS:]))
    text = (opened_by_prompt[0] if opened_by_prompt else "") + normalised(reply)
    *before, since_opening = re.split(REASONING_START, text)
    _, *after_closing = re.split(REASONING_END, since_opening, maxsplit=1)
    return bool(before) and not any(after_closing)


def check_generates(module: nn.Module) -> None:
    if not (is_causal_lm(module) and hasattr(module, "generate")):
        raise InputError("Only a Hugging Face causal language model can generate. Use run for other models.")


def resolve_option(encoded: Encoded, options: Mapping[str, Any], name: str) -> Any:
    """Resolve an option as `generate` does: first the argument, then a config argument, then the model's config."""
    configs = (options.get("generation_config"), encoded.generation_config)
    return _first_not_none(options.get(name), *(getattr(config, name, None) for config in configs))


def _first_not_none(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def has_batch_safe_config(encoded: Encoded) -> bool:
    settings = encoded.generation_config.to_diff_dict()
    # A zero turns a setting off, unless it is a token id.
    active = {name for name, value in settings.items() if value or (value == 0 and name.endswith("_id"))}
    return active <= BATCH_SAFE_CONFIG


def generation_batches(
    session: Session, run: Run, rows: Indices, allow_batching: bool = True
) -> Iterator[GenerationBatch]:
    """Split the rows into generation batches, each of which also contains its donors' prompts."""
    encoded = session.encoded
    if encoded.tokens is None:
        raise InputError("Generation accepts texts, (image, text) or token ids, and no custom preprocess function.")
    all_rows = GenerationBatch.of(run, rows, np.arange(len(rows))).rows  # [blocks, rows]
    has_images = any(tokens.image_shape for tokens in encoded.tokens)
    allow_batching = allow_batching and has_batch_safe_config(encoded) and not (has_images or encoded.one_at_a_time)

    shapes = encoded.shapes[all_rows]
    needs_padding = np.ptp(shapes, axis=0).any()
    pads = (allow_batching or needs_padding) and session.may_pad([edit.site for edit in run], all_rows.ravel())
    if needs_padding and not pads:
        raise InputError(
            "A donor is generated in the same batch as its recipient, but the two differ in length and cannot be "
            "padded. Use pairs of equal length, or answers instead of generated replies, and leave engine at 'auto'."
        )

    copies = len(all_rows) * (encoded.generation_config.num_beams or 1)
    widths = encoded.lengths[all_rows].max(0)
    order = np.lexsort((shapes[0], -widths))
    groups = [order] if pads else np.split(order, np.flatnonzero(np.diff(shapes[0][order])) + 1)
    for items in groups:
        within_budget = GENERATION_BUDGET_FACTOR * session.trace.tokens_per_batch() // widths[items[0]]
        max_prompts = encoded.max_rows or min(within_budget, MAX_PROMPTS.get(encoded.device.type, DEFAULT_MAX_PROMPTS))
        for part in split_into_batches(items, max(max_prompts // copies, 1) if allow_batching else 1):
            yield GenerationBatch.of(run, rows, part)


def generate_batch(
    session: Session, run: Run, batch: GenerationBatch, choose: Callable[[Tensor], Tensor] | None = None, **options: Any
) -> Any:
    """Generate one batch. Return the new `[sequences, tokens]`, or the model's output object if the options request it.

    `choose` may transform the edited rows' scores at each step, before the argmax.
    """
    blocks = len(batch.rows)
    if blocks > 1 or choose:

        def share_recipient_scores(ids: Tensor, scores: Tensor) -> Tensor:
            """Give each donor its recipient's scores, beam by beam, so that both select the same tokens."""
            recipient_scores = scores[: len(scores) // blocks]
            return (choose(recipient_scores) if choose else recipient_scores).repeat(blocks, 1)

        options = {"logits_processor": [share_recipient_scores]} | options

    _check_guidance(session.encoded, options, run)
    with applying_edits(session, run, batch):
        generated = call_generate(session, batch.rows.ravel(), options)
    width = session.encoded.lengths[batch.rows].max()
    return generated[: len(generated) // blocks, width:] if isinstance(generated, Tensor) else generated


def call_generate(session: Session, rows: Indices, options: Mapping[str, Any]) -> Any:
    """Call the model's `generate` on these prompts, greedily unless the options say otherwise."""
    model: Any = session.trace.module
    encoded = session.encoded
    if resolve_option(encoded, options, "token_healing"):
        raise InputError("token_healing rewrites the prompt's tokens, which is not supported. Turn it off.")
    tokenizer = encoded.interface.load_tokenizer()
    settings: dict[str, Any] = {"pad_token_id": tokenizer.eos_token_id or 0}
    if options.get("generation_config") is None:
        settings |= {"do_sample": False, "return_dict_in_generate": False}
    if resolve_option(encoded, options, "stop_strings"):
        settings["tokenizer"] = tokenizer
    prompts = encoded.prompts(rows)
    with user_code_errors("The model's generate failed", "Check its options, and the model's generation config."):
        return model.generate(prompts.pop("input_ids"), **(prompts | settings | dict(options)))


def _check_guidance(encoded: Encoded, options: Mapping[str, Any], run: Run) -> None:
    if run and resolve_option(encoded, options, "guidance_scale") not in (None, 1):
        raise InputError(
            "guidance_scale runs the model a second time without the prompt, where an edit has no position. Turn it "
            "off, or leave out the edits (--no-sites)."
        )
