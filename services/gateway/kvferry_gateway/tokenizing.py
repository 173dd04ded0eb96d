"""vLLM's /tokenize and /detokenize. The tokens are exactly those that a completion or a chat would send."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvferry_gateway.answers import Service
from kvferry_gateway.completions import read_body
from kvferry_gateway.errors import ApiError
from kvferry_gateway.requests import ChatBody, CompletionBody, convert, parse, read_fields
from kvferry_gateway.sampling import check_vocabulary
from kvferry_protocol.messages import Announce

MAX_TOKENS = 2**20


class TokenizeOptions(msgspec.Struct):
    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeBody(msgspec.Struct):
    most_token_ids: ClassVar[int] = MAX_TOKENS

    tokens: list[int]
    model: str = ""


def tokenize(service: Service, limits: Announce, data: bytes) -> dict[str, Any]:
    fields = read_fields(data)
    options = convert(TokenizeOptions, fields)
    body = convert(ChatBody, fields) if "messages" in fields else convert(CompletionBody, fields)
    service.check_model(body.model)
    [prompt] = body.prompts(service.text, limits.max_model_len)
    name = service.text.tokenizer.id_to_token
    names = [name(token) for token in prompt.tokens] if options.return_token_strs else None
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
        with service.admission.enter(scope["tenant"].label) as ticket:
            data = await read_body(scope, receive, ticket)
            limits = await service.limits()
            document = await ticket.run(lambda: msgspec.json.encode(self.convert(service, limits, data)))
        await Response(document, media_type="application/json")(scope, receive, send)
