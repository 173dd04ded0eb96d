"""A stateless /v1/responses: a request becomes a chat request, and the chat's answer becomes output items."""

from kvferry_gateway.responses.body import ResponsesBody
from kvferry_gateway.responses.reply import ResponsesReply

__all__ = ["ResponsesBody", "ResponsesReply"]
