"""Having a language model write, in batches and under edits. The model's own `generate` does it, with its cache."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.core.arrays import Indices
from claimcard.core.edits import Run
from claimcard.core.errors import InputError
from claimcard.data.conversations import is_conversation
from claimcard.data.examples import Examples
from claimcard.data.inputs import Inputs
from claimcard.models.calling import blamed_on_the_user
from claimcard.models.huggingface import is_causal_lm, pretrained_part
from claimcard.models.inputs.batching import in_equal_parts
from claimcard.models.running.generation_edits import Lineup, editing
from claimcard.models.running.session import Session

MOST_PROMPTS = {"cpu": 64}
MOST_PROMPTS_ELSEWHERE = 256
PROMPTS_TIMES = 8  # Each step has one token for each prompt, so a batch takes more prompts than a pass would.
# Options that mean the same for a padded prompt in a batch as for that prompt alone.
SAME_IN_A_BATCH = {"max_new_tokens", "min_new_tokens", "suppress_tokens", "use_cache"}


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
        if is_single and encoded.inputs.kind == "text pair" and not encoded.interface.chat:
            raise InputError(
                "A tuple of two texts could be two prompts or one. For two continuations, pass a list. For one, join "
                "the texts, or use chat=True, which reads them as the system's message and the user's."
            )
        made = continuations(session, run, np.arange(len(encoded)), **options)
    return made[0] if is_single else made


def _is_one_prompt(value: Any) -> bool:
    """One prompt is a text, a conversation, a tuple of two parts, or a flat row of token ids."""
    if isinstance(value, Examples | Inputs):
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
        texts = decoded(session, made)
        results |= dict(zip(lineup.items, texts if len(texts) == len(lineup.items) else [texts], strict=True))
    return [results[item] for item in range(len(rows))]


def lineups(session: Session, run: Run, rows: Indices, together: bool = True) -> Iterator[Lineup]:
    """The rows in batches, with their twins."""
    encoded = session.encoded
    if encoded.tokens is None:
        raise InputError("Generation takes texts, (image, text) or token ids, and no preprocess function of your own.")
    every = Lineup.of(run, rows, np.arange(len(rows))).rows  # [blocks, rows]
    defaults = pretrained_part(session.trace.module).generation_config
    counts_padding = bool(defaults.min_length or defaults.no_repeat_ngram_size)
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

    widths = encoded.lengths[every].max(0)
    order = np.lexsort((shapes[0], -widths))
    groups = [order] if pads else np.split(order, np.flatnonzero(np.diff(shapes[0][order])) + 1)
    for items in groups:
        fitting = PROMPTS_TIMES * session.trace.tokens_per_batch() // widths[items[0]]
        most = encoded.most_rows or min(fitting, MOST_PROMPTS.get(encoded.device.type, MOST_PROMPTS_ELSEWHERE))
        for part in in_equal_parts(items, max(most // len(every), 1) if together else 1):
            yield Lineup.of(run, rows, part)


def written(
    session: Session, run: Run, lineup: Lineup, choose: Callable[[Tensor], Tensor] | None = None, **options: Any
) -> Any:
    """The new tokens, `[sequences, tokens]`, or the model's own result if the options ask for that.

    `choose` may change the edited rows' scores at each step, before the largest is taken.
    """
    model: Any = session.trace.module
    prompts = session.encoded.prompts(lineup.rows.ravel())
    blocks, count = lineup.rows.shape
    settings: dict[str, Any] = {"pad_token_id": session.encoded.interface.load_tokenizer().eos_token_id or 0}
    if options.get("generation_config") is None:
        settings |= {"do_sample": False, "return_dict_in_generate": False}
    if blocks > 1 or choose:

        def as_the_recipient(ids: Tensor, scores: Tensor) -> Tensor:
            own = choose(scores[:count]) if choose else scores[:count]
            return own.repeat(blocks, 1)

        settings |= {"logits_processor": [as_the_recipient], "num_beams": 1, "num_return_sequences": 1}

    ids = prompts.pop("input_ids")
    with editing(session, run, lineup), blamed_on_the_user("The model's generate failed", "Check its options."):
        made = model.generate(ids, **(prompts | settings | options))
    return made[: len(made) // blocks, ids.shape[1] :] if isinstance(made, Tensor) else made


def decoded(session: Session, tokens: Tensor) -> list[str]:
    """Each sequence up to its end marker. What follows that is the padding of a batch."""
    ends = pretrained_part(session.trace.module).generation_config.eos_token_id
    is_end = torch.isin(tokens.cpu(), torch.tensor([] if ends is None else ends, dtype=torch.long))
    lengths = (is_end.cumsum(1) == is_end).sum(1)
    kept: Sequence[list[int]] = [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]
    return list(session.encoded.interface.load_tokenizer().batch_decode(kept, skip_special_tokens=True))
