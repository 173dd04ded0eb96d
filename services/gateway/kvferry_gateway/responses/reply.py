"""A response as one document, or as typed events. Events are numbered from 0, and the last holds the document."""

from __future__ import annotations

import secrets
import time

from msgspec import Raw
from msgspec.json import decode, encode

from kvferry_gateway.answers import Answer, Delta
from kvferry_gateway.errors import ApiError
from kvferry_gateway.logprobs import chat_logprobs
from kvferry_gateway.replies import Reply
from kvferry_gateway.responses.body import ResponsesBody
from kvferry_gateway.responses.items import Json
from kvferry_gateway.responses.output import Output


class ResponsesReply(Reply):
    request: ResponsesBody

    def __init__(self, answer: Answer, request: ResponsesBody) -> None:
        super().__init__(answer, request)
        self._events: list[bytes] = []
        self._sequence_number = 0
        self._tokens: list[int] = []
        self._cut_short = False
        # Not the request's id: a caller may reuse that, and clients tell a conversation's items apart by their ids.
        response_id = secrets.token_hex(12)
        self._output = Output(self._tell, response_id, scored=request.logprobs)
        self._head: Json = {
            "id": f"resp_{response_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": answer.service.model,
            **_repeated(request, answer.service.text.dialect.parallel_by_default),
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "previous_response_id", "usage")),
            "background": False,
            "store": False,
            "truncation": "disabled",
        }

    def whole(self, choices: list[Delta]) -> bytes:
        self._note_sampling()
        self.events(choices[0])
        return encode(self._finished())

    def opening(self) -> bytes:
        self._note_sampling()
        self._tell_created()
        return self._flush()

    def events(self, delta: Delta) -> bytes:
        # A logprob is in five events, so it is encoded once.
        logprobs = chat_logprobs(delta.logprobs, self.answer.service.text.spellings) if delta.logprobs else ()
        self._output.take(delta, [Raw(encode(logprob)) for logprob in logprobs])
        self._tokens += delta.tokens
        self._cut_short = delta.finish_reason == "length"
        return self._flush()

    def ending(self) -> bytes:
        response = self._finished()
        self._tell(f"response.{response['status']}", {"response": response})
        return self._flush()

    def failure(self, error: ApiError) -> bytes:
        if not self._sequence_number:
            self._tell_created()
        # The specification has the fields in the event itself, but OpenAI's client raises only for those in `error`.
        document = decode(error.body())
        self._tell("error", {"code": error.code, "message": str(error), "param": error.param} | document)
        # A response's error has a closed list of codes.
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        self._tell("response.failed", {"response": self._response("failed") | {"error": cause}})
        return self._flush()

    def _note_sampling(self) -> None:
        """The model's defaults are known once the answer has started."""
        for name in ("temperature", "top_p"):
            if self._head[name] is None:
                self._head[name] = getattr(self.answer.sampling, name)

    def _response(self, status: str) -> Json:
        return self._head | {"status": status, "output": self._output.json()}

    def _finished(self) -> Json:
        if self._cut_short:
            response = self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response = self._response("completed") | {"completed_at": int(time.time())}
        usage = self.answer.usage
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            # Clients price written tokens apart from other input, and here they cost nothing more.
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if self.request.return_token_ids:
            response |= {"prompt_token_ids": self.answer.prompts[0], "token_ids": self._tokens}
        return response

    def _tell_created(self) -> None:
        for kind in ("response.created", "response.in_progress"):
            self._tell(kind, {"response": self._response("in_progress")})

    def _tell(self, kind: str, fields: Json) -> None:
        if self.request.stream:
            data = encode({"type": kind, "sequence_number": self._sequence_number, **fields})
            self._events.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))
            self._sequence_number += 1

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _repeated(request: ResponsesBody, parallel_by_default: bool) -> Json:
    """The options that a response repeats."""
    parallel = request.parallel_tool_calls
    return {
        "instructions": request.instructions,
        "max_output_tokens": request.asked_tokens,
        "metadata": request.metadata,
        "parallel_tool_calls": parallel_by_default if parallel is None else parallel,
        "reasoning": {"effort": request.reasoning.effort, "summary": None},
        "temperature": request.temperature,
        "text": {"format": request.text.format or {"type": "text"}},
        "tool_choice": request.tool_choice,
        "tools": request.tools,
        "top_logprobs": request.top_logprobs,
        "top_p": request.top_p,
    }
