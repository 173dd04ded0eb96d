"""Runs `kvferry top`. Only the first reading must work: after that it waits for the gateway however long it takes."""

from __future__ import annotations

import math
import sys
import time
from collections import deque
from contextlib import suppress

from rich.console import Console
from rich.live import Live

from kvferry.top.reading import Gateway
from kvferry.top.settings import TopSettings
from kvferry.top.view import view
from kvferry_protocol.errors import SetupError

WINDOW_SECONDS = 5  # workers report once a second, so rates over less would flicker


def main(settings: TopSettings) -> None:
    gateway = Gateway(settings.url, settings.api_key[0].get_secret_value() if settings.api_key else None)
    console = Console(highlight=False)
    with suppress(KeyboardInterrupt):
        if settings.once or not sys.stdout.isatty() or console.is_dumb_terminal:
            first = gateway.read()
            time.sleep(settings.interval)
            console.print(view(gateway.url, [first, gateway.read()]))
        else:
            _watch(gateway, console, settings.interval)


def _watch(gateway: Gateway, console: Console, interval_seconds: float) -> None:
    readings = deque([gateway.read()], maxlen=math.ceil(WINDOW_SECONDS / interval_seconds) + 1)
    problem = None
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(view(gateway.url, readings, problem), refresh=True)
            time.sleep(interval_seconds)
            try:
                readings.append(gateway.read())
                problem = None
            except SetupError as error:
                problem = str(error)
