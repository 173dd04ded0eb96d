"""The error that users are meant to read."""


class SetupError(Exception):
    """A process cannot start as configured. The message names the cause and the way out, and needs no traceback."""
