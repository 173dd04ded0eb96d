"""vLLM's /tokenize and /detokenize. The tokens are exactly those that a completion or a chat would send."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvferry_gateway.answers import Service
from kvferry_gateway.completions import read_body
from kvferry_gateway.errors import ApiError
from kvferry_gateway.requests import ChatBody, CompletionBody, parse, read_fields
from kvferry_gateway.sampling import check_vocabulary
from kvferry_protocol.messages import Announce

MAX_TOKENS = 2**20


class TokenizeOptions(msgspec.Struct):
    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeBody(msgspec.Struct):
    tokens: list[int]
    model: str = ""


def tokenize(service: Service, limits: Announce, data: bytes) -> dict[str, Any]:
    options = parse(TokenizeOptions, data)
    body = parse(ChatBody, data) if "messages" in read_fields(data) else parse(CompletionBody, data)
    service.check_model(body.model)
    [prompt] = body.prompts(service.text, limits.max_model_len)
    names = list(map(service.text.tokenizer.id_to_token, prompt.tokens)) if options.return_token_strs else None
    return {
        "count": len(prompt.tokens),
        "max_model_len": limits.max_model_len,
        "tokens": prompt.tokens,
        "token_strs": names,
    }


def detokenize(service: Service, limits: Announce, data: bytes) -> dict[str, Any]:
    body = parse(DetokenizeBody, data)
    service.check_model(body.model)
    if len(body.tokens) > MAX_TOKENS:
        raise ApiError(f"tokens may hold at most {MAX_TOKENS} ids", param="tokens")
    check_vocabulary(body.tokens, limits.vocab_size, "tokens")
    return {"prompt": service.text.tokenizer.decode_batch([body.tokens], skip_special_tokens=False)[0]}


@dataclass(frozen=True)
class TextEndpoint:
    service: Service
    convert: Callable[[Service, Announce, bytes], dict[str, Any]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self.service
        data = await read_body(scope, receive)
        limits = await service.limits()
        loop = asyncio.get_running_loop()
        document = await loop.run_in_executor(service.tokenizers, self.convert, service, limits, data)
        await Response(msgspec.json.encode(document), media_type="application/json")(scope, receive, send)
