"""Tools and reasoning: how a model is told of them, held to them, and read."""

from kvferry_gateway.formats.dialect import Dialect, Turn
from kvferry_gateway.formats.fields import ToolFields
from kvferry_gateway.formats.parser import CallDelta, Parsed, Parser

__all__ = ["CallDelta", "Dialect", "Parsed", "Parser", "ToolFields", "Turn"]
