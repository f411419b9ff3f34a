"""Where each generated sequence ends, and whether the model had finished its reply there."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.outputs import NonAnswer
from claimcard.models.inputs.encoding import Encoded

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
