"""Log probabilities in OpenAI's two shapes. A token is shown by its own bytes, which may be part of a character."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from kvferry_protocol.messages import Score

_IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI sends
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = {0x100 + place: byte for place, byte in enumerate(_UNPRINTABLE)}


class Logprob(NamedTuple):
    token: int
    score: Score | None  # a prompt's first token has none
    offset: int  # where its text starts in the choice's, in characters


class Spellings(dict[int, bytes]):
    """The bytes of each token, worked out when first needed. Ids that only pad the vocabulary have none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder()
        super().__init__((token, added[token].content.encode()) for token in added)
        self._tokenizer = tokenizer
        self._byte_level = tokenizer.decoder is not None and tokenizer.decoder.decode(["aĠb"]) == "a b"

    def __missing__(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_token(token) or ""
        if self._byte_level:
            spelling = piece.translate(_TO_LATIN_1).encode("latin-1", "replace")
        elif byte := _BYTE_TOKEN.fullmatch(piece):
            spelling = bytes.fromhex(byte[1])
        else:
            spelling = piece.replace("▁", " ").encode()
        self[token] = spelling
        return spelling


def chat_logprobs(logprobs: Sequence[Logprob], spellings: Spellings) -> list[dict[str, Any]]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        spelling = spellings[token]
        return {"token": spelling.decode(errors="backslashreplace"), "logprob": _finite(logprob), "bytes": [*spelling]}

    return [
        entry(token, score.logprob) | {"top_logprobs": list(map(entry, score.top_tokens, score.top_logprobs))}
        for token, score, _ in logprobs
        if score
    ]


def completion_logprobs(logprobs: Sequence[Logprob], spellings: Spellings) -> dict[str, Any]:
    def alternatives(token: int, score: Score) -> dict[str, float]:
        """The token itself is always among them. Of two that are spelled alike, the likelier stays."""
        top: dict[str, float] = {}
        for other, logprob in (*zip(score.top_tokens, score.top_logprobs, strict=True), (token, score.logprob)):
            top.setdefault(_name(spellings[other]), _finite(logprob))
        return top

    return {
        "tokens": [_name(spellings[token]) for token, _, _ in logprobs],
        "token_logprobs": [_finite(score.logprob) if score else None for _, score, _ in logprobs],
        "top_logprobs": [alternatives(token, score) if score else None for token, score, _ in logprobs],
        "text_offset": [offset for _, _, offset in logprobs],
    }


def _name(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
