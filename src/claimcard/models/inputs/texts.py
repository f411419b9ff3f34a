"""From texts and conversations to tokens, with each row's answers and spans."""

from dataclasses import replace

from claimcard.data.inputs import Inputs
from claimcard.data.marks import Marks, answers_to
from claimcard.models.calling import Interface
from claimcard.models.inputs.chat import ChatTemplate
from claimcard.models.inputs.tokens import Tokens, answers_after, tokenize


def tokens_of_texts(interface: Interface, inputs: Inputs, continued: bool, has_decoder: bool) -> list[Tokens]:
    tokenizer = interface.load_tokenizer()
    template = ChatTemplate(tokenizer) if interface.chat or inputs.kind == "conversation" else None
    rows = []
    for row, marks in enumerate(inputs.marks or [Marks()] * len(inputs)):
        parts = inputs.parts(row)
        spans = marks.spans
        if template:
            item = inputs.items[row]
            parts = [template.apply(item)]
            spans = {name: template.place(item, span) for name, span in spans.items()}

        if has_decoder:  # The answers go to the decoder, so the text does not affect how they are spelled.
            answers = answers_after(tokenizer, "", marks.answers or interface.answers)
            rows.append(replace(tokenize(tokenizer, parts, (), spans, continued=False), answers=answers))
        else:
            own = answers_to(parts[-1], marks) if continued else marks.answers
            rows.append(tokenize(tokenizer, parts, own or interface.answers, spans, continued))
    return rows
