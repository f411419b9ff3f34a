"""Having a language model write, in batches and under edits. The model's own `generate` does it, with its cache."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.core.user_code import blamed_on_the_user
from claimcard.data.examples import Examples
from claimcard.data.items import is_conversation
from claimcard.data.rows import Rows
from claimcard.model.outputs import NonAnswer
from claimcard.network.edits import Run
from claimcard.network.engine.generation_edits import Lineup, editing
from claimcard.network.engine.session import Session
from claimcard.network.huggingface import is_causal_lm
from claimcard.network.inputs.encoding import Encoded, in_equal_parts

# MERGED: Where each generated sequence ends, and whether the model had finished its reply there.


# The marks around a model's reasoning, matched without white space or capitals.
_NAME = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
OPENS = rf"[<\[◁]{_NAME}[>\]▷]|<\|(?:start_thinking|begin_of_thought)\|>|<\|channel\|?>(?:analysis|thought)"
CLOSES = rf"[<\[◁]/{_NAME}[>\]▷]|<\|(?:end_thinking|end_of_thought)\|>|<\|channel\|>final|<channel\|>"
PROMPT_TAIL = 12  # Tokens: enough to hold a mark with which a chat template opens the reasoning.


class Reply(NamedTuple):
    """`non_answer` says why the text is not the model's finished reply, if it is not."""

    text: str
    non_answer: NonAnswer | None


def replies_of(encoded: Encoded, rows: Indices, tokens: Tensor, setting: Callable[[str], Any]) -> list[Reply]:
    """Decode the new `tokens`, `[sequences, steps]`, of these rows. `setting` looks up an option of `generate`."""
    assert encoded.tokens is not None
    tokenizer = encoded.interface.load_tokenizer()
    tokens = tokens.cpu()
    rows = rows.repeat(len(tokens) // len(rows))
    end_ids = setting("eos_token_id")
    is_eos = torch.isin(tokens, torch.tensor([] if end_ids is None else end_ids, dtype=torch.long))
    is_end = is_eos | _at_stop_string(encoded, rows, tokens, setting("stop_strings"))
    lengths = (is_end.cumsum(1) == is_end).sum(1)  # Whatever follows the first end is the padding of a batch.
    limit = setting("max_new_tokens")
    # A chat model's turn has an end, and so has a reply with stop strings. A base model's continuation may have none.
    has_an_end = bool(getattr(tokenizer, "chat_template", None) or encoded.interface.chat or setting("stop_strings"))

    replies = []
    for index, (row, length) in enumerate(zip(rows, lengths.tolist(), strict=True)):
        ids = tokens[index, :length].tolist()
        is_forced = length == limit and setting("forced_eos_token_id") is not None
        is_cut = is_forced or not is_end[index].any()
        non_answer = None
        if _ends_in_reasoning(tokenizer, encoded.tokens[row].ids, ids[: length - int(is_eos[index, length - 1])]):
            non_answer = NonAnswer("reasoning")
        elif is_cut and not _is_the_models_own(limit, encoded):
            non_answer = NonAnswer("cut_off" if has_an_end else "continuation")
        replies.append(Reply(tokenizer.decode(ids, skip_special_tokens=True), non_answer))
    return replies


def _is_the_models_own(limit: int | None, encoded: Encoded) -> bool:
    """Whether the deployment would have cut the reply too, by the limit in the model's generation config."""
    own = encoded.generation_config.max_new_tokens
    return bool(own and limit and own <= limit)


def _at_stop_string(encoded: Encoded, rows: Indices, tokens: Tensor, stop_strings: Any) -> Tensor:
    """`[sequences, steps]`: whether a stop string is complete at each token. One may begin in the prompt."""
    if not stop_strings:
        return torch.zeros_like(tokens, dtype=torch.bool)
    from transformers import StopStringCriteria

    stops = StopStringCriteria(encoded.interface.load_tokenizer(), stop_strings)
    prompts = encoded.prompts(rows)["input_ids"].cpu()
    whole = torch.cat([prompts, tokens], 1)
    return torch.stack([stops(whole[:, :end], None) for end in range(prompts.shape[1] + 1, whole.shape[1] + 1)], 1)


def _ends_in_reasoning(tokenizer: Any, prompt: tuple[int, ...], reply: list[int]) -> bool:
    """Whether reasoning has begun, in the reply or at the very end of the prompt, and no answer follows it."""

    def squeezed(ids: Any) -> str:
        return "".join(tokenizer.decode(list(ids), skip_special_tokens=False).split()).lower()

    opened_by_prompt = re.search(rf"(?:{OPENS})$", squeezed(prompt[-PROMPT_TAIL:]))
    text = (opened_by_prompt[0] if opened_by_prompt else "") + squeezed(reply)
    *before, since_opening = re.split(OPENS, text)
    _, *after_closing = re.split(CLOSES, since_opening, maxsplit=1)
    return bool(before) and not any(after_closing)


MOST_PROMPTS = {"cpu": 64}
MOST_PROMPTS_ELSEWHERE = 256
PROMPTS_TIMES = 8  # Each step has one token for each prompt, so a batch takes more prompts than a pass would.
# Options that mean the same for a padded prompt in a batch as for that prompt alone.
SAME_IN_A_BATCH = {"max_new_tokens", "min_new_tokens", "suppress_tokens", "use_cache"}
# The same for the generation config. With any other setting, such as `min_length`, prompts are run one by one.
CONFIG_SAME_IN_A_BATCH = SAME_IN_A_BATCH | {
    *("transformers_version", "_from_model_config", "cache_implementation", "max_length", "stop_strings"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "forced_eos_token_id", "begin_suppress_tokens"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("num_beams", "length_penalty", "early_stopping"),
}
USUAL_NEW_TOKENS = 20


def check_generates(module: nn.Module) -> None:
    if not (is_causal_lm(module) and hasattr(module, "generate")):
        raise InputError("Only a Hugging Face causal language model can generate. Use run for other models.")


def generate(
    module: nn.Module,
    open_session: Callable[[Any], AbstractContextManager[Session]],
    text: Any,
    run: Run,
    **options: Any,
) -> Any:
    """What `Subject.generate` does. `open_session` makes some inputs ready for the model."""
    check_generates(module)
    is_single = _is_one_prompt(text)
    with open_session([text] if is_single else text) as session:
        encoded = session.encoded
        options["max_new_tokens"] = _first_stated(setting(encoded, options, "max_new_tokens"), USUAL_NEW_TOKENS)
        made = continuations(session, run, np.arange(len(encoded)), **options)
    return made[0] if is_single else made


def setting(encoded: Encoded, options: Mapping[str, Any], name: str) -> Any:
    """An option as `generate` resolves it: the argument, then a config among the arguments, then the model's config."""
    configs = (options.get("generation_config"), encoded.generation_config)
    return _first_stated(options.get(name), *(getattr(config, name, None) for config in configs))


def _first_stated(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _is_one_prompt(value: Any) -> bool:
    """One prompt is a text, a conversation, a tuple of two parts, or a flat row of token ids."""
    if isinstance(value, Examples | Rows):
        return False
    if is_conversation(value):
        return True
    if isinstance(value, Mapping):
        value = value.get("input_ids")
    if isinstance(value, str) or not hasattr(value, "__len__"):
        return True
    if isinstance(value, Tensor):
        return value.ndim == 1
    if isinstance(value, list | tuple | np.ndarray) and len(value) and isinstance(value[0], Integral):
        return True
    return isinstance(value, tuple) and len(value) == 2


def continuations(session: Session, run: Run, rows: Indices, **options: Any) -> list[Any]:
    """What the model writes after each prompt. Greedy, unless the options of its `generate` say otherwise.

    Each is a text, or a list of texts if several sequences are asked for. With `return_dict_in_generate` it is the
    model's own result.
    """
    session.check([run], len(rows))
    is_plain = options.keys() <= SAME_IN_A_BATCH
    results: dict[int, Any] = {}
    for lineup in lineups(session, run, rows, together=is_plain):
        if len(lineup.rows) > 1 and not is_plain:
            raise InputError("A patch holds through greedy generation alone. Leave out the options of generate.")
        made = written(session, run, lineup, **options)
        if not isinstance(made, Tensor):
            results[lineup.items[0]] = made
            continue
        replies = replies_of(session.encoded, lineup.rows[0], made, partial(setting, session.encoded, options))
        texts = [reply.text for reply in replies]
        results |= dict(zip(lineup.items, texts if len(texts) == len(lineup.items) else [texts], strict=True))
    return [results[item] for item in range(len(rows))]


def lineups(session: Session, run: Run, rows: Indices, together: bool = True) -> Iterator[Lineup]:
    """The rows in batches, with their twins."""
    encoded = session.encoded
    if encoded.tokens is None:
        raise InputError("Generation takes texts, (image, text) or token ids, and no preprocess function of your own.")
    every = Lineup.of(run, rows, np.arange(len(rows))).rows  # [blocks, rows]
    stated = {name for name, value in encoded.generation_config.to_diff_dict().items() if value}
    counts_padding = not stated <= CONFIG_SAME_IN_A_BATCH
    has_images = any(tokens.image_shape for tokens in encoded.tokens)
    together = together and not (counts_padding or has_images or encoded.one_at_a_time)

    shapes = encoded.shapes[every]
    needs_padding = np.ptp(shapes, axis=0).any()
    pads = (together or needs_padding) and session.may_pad([edit.site for edit in run], every.ravel())
    if needs_padding and not pads:
        raise InputError(
            "A donor writes beside its recipient, and here the two differ in length and cannot be padded. Use pairs "
            "of one length, or answers in place of written replies, and leave engine at 'auto'."
        )

    copies = len(every) * (encoded.generation_config.num_beams or 1)
    widths = encoded.lengths[every].max(0)
    order = np.lexsort((shapes[0], -widths))
    groups = [order] if pads else np.split(order, np.flatnonzero(np.diff(shapes[0][order])) + 1)
    for items in groups:
        fitting = PROMPTS_TIMES * session.trace.tokens_per_batch() // widths[items[0]]
        most = encoded.most_rows or min(fitting, MOST_PROMPTS.get(encoded.device.type, MOST_PROMPTS_ELSEWHERE))
        for part in in_equal_parts(items, max(most // copies, 1) if together else 1):
            yield Lineup.of(run, rows, part)


def written(
    session: Session, run: Run, lineup: Lineup, choose: Callable[[Tensor], Tensor] | None = None, **options: Any
) -> Any:
    """The new tokens, `[sequences, tokens]`, or the model's own result if the options ask for that.

    `choose` may change the edited rows' scores at each step, before the largest is taken.
    """
    model: Any = session.trace.module
    encoded = session.encoded
    _check_settings(partial(setting, encoded, options), run)
    tokenizer = encoded.interface.load_tokenizer()
    prompts = encoded.prompts(lineup.rows.ravel())
    blocks = len(lineup.rows)
    settings: dict[str, Any] = {"pad_token_id": tokenizer.eos_token_id or 0}
    if options.get("generation_config") is None:
        settings |= {"do_sample": False, "return_dict_in_generate": False}
    if setting(encoded, options, "stop_strings"):
        settings["tokenizer"] = tokenizer
    if blocks > 1 or choose:

        def as_the_recipient(ids: Tensor, scores: Tensor) -> Tensor:
            """A twin gets its recipient's scores, beam by beam, and so makes the same choices."""
            own = scores[: len(scores) // blocks]
            return (choose(own) if choose else own).repeat(blocks, 1)

        settings["logits_processor"] = [as_the_recipient]

    ids = prompts.pop("input_ids")
    remedy = "Check its options, and the model's generation config."
    with editing(session, run, lineup), blamed_on_the_user("The model's generate failed", remedy):
        made = model.generate(ids, **(prompts | settings | options))
    return made[: len(made) // blocks, ids.shape[1] :] if isinstance(made, Tensor) else made


def _check_settings(stated: Callable[[str], Any], run: Run) -> None:
    if stated("token_healing"):
        raise InputError("token_healing rewrites the prompt's tokens, which cannot be followed. Turn it off.")
    if run and stated("guidance_scale") not in (None, 1):
        raise InputError(
            "guidance_scale runs the model a second time without the prompt, where an edit has no position. Turn it "
            "off, or leave out the edits (--no-sites)."
        )
