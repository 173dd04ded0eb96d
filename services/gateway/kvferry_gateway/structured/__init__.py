"""What a request says its answer must look like, as a format of xgrammar's structural tags. Workers compile it."""

from kvferry_gateway.structured.fields import Format, Structured, schema_format

__all__ = ["Format", "Structured", "schema_format"]
