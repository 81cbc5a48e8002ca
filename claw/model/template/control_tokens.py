"""Keeps control tokens that were typed as text apart from those that the chat template writes.

Text is escaped before the template sees it, by a break between the letters of each control token in it. The tokens
that are still whole after rendering are therefore the template's own, and only those get their ids.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from claw.records import Ids

BREAK = str(10**18 + secrets.randbelow(10**18))  # digits pass through any template's filters. It reaches no id
BRACKETED = re.compile(r"<.+>|\[.+\]")


class ControlTokens:
    """A tokenizer's special tokens, and those of its other added tokens that structure a turn."""

    def __init__(self, tokenizer: Any, source: str, marks: Collection[str]) -> None:
        def structures(text: str) -> bool:
            return bool(BRACKETED.fullmatch(text)) and (text in source or text in marks or text.startswith("<|"))

        self._tokenizer, self._added = tokenizer, dict(tokenizer.added_tokens_decoder)
        self.ids = {
            token.content: id_
            for id_, token in self._added.items()
            if len(token.content) > 1 and token.content.strip() and (token.special or structures(token.content))
        }
        self._pattern = any_of(self.ids)

    def escape(self, value: Any, keep: Collection[str] = ()) -> Any:
        """Every string in the value, however deep."""
        if isinstance(value, str):
            return self._pattern.sub(lambda found: found[0] if found[0] in keep else BREAK.join([*found[0], ""]), value)
        if isinstance(value, Mapping):
            return {self.escape(key, keep): self.escape(inner, keep) for key, inner in value.items()}
        return [self.escape(inner, keep) for inner in value] if isinstance(value, list | tuple) else value

    def encode(self, text: str, add_special_tokens: bool = False) -> Ids:
        if BREAK not in text:
            return tuple(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return self._encode_in_pieces(text)
        twin, own_ids = self._twin
        text = unescape(self._pattern.sub(lambda found: _alias(self.ids[found[0]]), text))
        encoding, ids = twin.encode(text, add_special_tokens=add_special_tokens), []
        for id_, added, (start, end) in zip(encoding.ids, encoding.special_tokens_mask, encoding.offsets, strict=True):
            if added or id_ in own_ids:
                ids.append(id_ if added else own_ids[id_])
            elif id_ in self._added and (typed := text[start:end]) in self.ids:  # a Unigram model finds it by itself
                ids += [token.id for letter in typed for token in twin.model.tokenize(letter)]
            else:
                ids.append(id_)
        return tuple(ids)

    @cached_property
    def _twin(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """Shares the model, but knows control tokens only by aliases. Also gives the real id of each added token.

        So a prompt is still encoded in one piece: SentencePiece would put a space before each of several.
        """
        real = self._tokenizer.backend_tokenizer
        twin = Tokenizer(real.model)
        for part in ("normalizer", "pre_tokenizer", "post_processor"):
            if getattr(real, part) is not None:
                setattr(twin, part, getattr(real, part))
        names = {id_: _alias(id_) if token.content in self.ids else token.content for id_, token in self._added.items()}
        flags = "single_word", "lstrip", "rstrip", "normalized"
        twin.add_tokens(
            [AddedToken(names[id_], **{flag: getattr(one, flag) for flag in flags}) for id_, one in self._added.items()]
        )
        return twin, {twin.token_to_id(name): id_ for id_, name in names.items()}

    def _encode_in_pieces(self, text: str) -> Ids:
        """For a tokenizer that is written in Python: each letter of a typed token is encoded by itself."""
        pieces = (self._tokenizer.encode(piece, add_special_tokens=False) for piece in text.split(BREAK))
        return tuple(id_ for piece in pieces for id_ in piece)


def unescape(text: str) -> str:
    return text.replace(BREAK, "")


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _alias(id_: int) -> str:
    return f"<{id_}:{BREAK[::-1]}>"
