"""Turning strings and ids into single tokens."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from operator import index
from typing import Any, TypeAlias

from claimcard.core.errors import InputError

Token: TypeAlias = str | int


@dataclass(frozen=True)
class Vocabulary:
    """`size` columns, and the tokenizer that names them, if there is one."""

    size: int
    tokenizer: Any = None

    def id_of(self, token: Any) -> int:
        """A string must be exactly one known token, as written: no marker is added, and its spaces are kept."""
        if isinstance(token, str):
            if self.tokenizer is None:
                raise InputError(f"{token!r} is a string, and this geometry has no tokenizer. Pass token ids.")
            ids = self.tokenizer.encode(token, add_special_tokens=False)
            if len(ids) != 1:
                raise InputError(f"{token!r} is {len(ids)} tokens, and must be one. Check its leading space.")
            if ids[0] == self.tokenizer.unk_token_id and token != self.tokenizer.unk_token:
                raise InputError(f"{token!r} is not in the vocabulary. Choose another word.")
            token = ids[0]
        is_boolean = "bool" in str(getattr(token, "dtype", type(token)))  # True would pass for the id 1.
        try:
            number = -1 if is_boolean else index(token)
        except TypeError:
            number = -1
        if not 0 <= number < self.size:
            raise InputError(f"{token!r} is no token. Pass a string, or an id from 0 to {self.size - 1}.")
        if self.tokenizer is not None and self.tokenizer.convert_ids_to_tokens(number) is None:
            raise InputError(f"The id {number} is a spare row of the head, which no text maps to. Choose a real token.")
        return number

    def label(self, token: Token, number: int) -> str:
        """A token as the user wrote it, or else as the tokenizer spells it."""
        if isinstance(token, str):
            return token
        return self.tokenizer.decode([number]) if self.tokenizer else str(number)

    def usable(self, words: Iterable[str]) -> list[int]:
        """The distinct ids of those words that are one token."""
        ids = []
        for word in words:
            try:
                ids.append(self.id_of(word))
            except InputError:
                continue
        return list(dict.fromkeys(ids))

    def serialised(self) -> bytes:
        if self.tokenizer is None:
            return b""
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise InputError("Only a fast tokenizer can be saved with a geometry. Fit with token_ids= in its place.")
        special = {name: token for name, token in self.tokenizer.special_tokens_map.items() if isinstance(token, str)}
        return json.dumps({"backend": self.tokenizer.backend_tokenizer.to_str(), "special": special}).encode()

    @staticmethod
    def restored_tokenizer(content: bytes) -> Any:
        if not content:
            return None
        from tokenizers import Tokenizer
        from transformers import PreTrainedTokenizerFast

        stored = json.loads(content)
        return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(stored["backend"]), **stored["special"])
