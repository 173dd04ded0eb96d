"""The Python API: a worker and the gateway's text code inside the user's own program."""
