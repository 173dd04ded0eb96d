"""The `kvferry` command. It imports a service only to run it, so that help and errors about flags come at once."""

from __future__ import annotations

import inspect
import socket
import sys
from importlib import import_module, metadata
from typing import Annotated, Any

import typer

from kvferry import flags
from kvferry.plan import ERROR_PREFIX, ServeSettings
from kvferry.top.settings import TopSettings
from kvferry_operator.settings import OperatorSettings
from kvferry_protocol.errors import SetupError
from kvferry_protocol.settings import GatewaySettings, Settings, WorkerSettings, env_name

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # its tracebacks can show local variables, and so keys
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "terminal_width": 120},
)


def _show_version(asked: bool) -> None:
    if asked:
        print("kvferry", metadata.version("kvferry"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Serve language models with prefill and decode in separate workers."""


def _add_command(name: str, summary: str, module: str, model: type[Settings], *own: inspect.Parameter) -> None:
    """Add a command that reads `model` and calls the `main` of `module`. `own` replaces or adds parameters."""

    def command(listener_fd: int | None = None, **values: Any) -> None:
        settings = flags.parse(model, values)
        handed = {} if listener_fd is None else {"listener": socket.socket(fileno=listener_fd)}
        import_module(module).main(settings, **handed)

    without = {parameter.name for parameter in own} | getattr(model, "chosen_by_launcher", set())
    parameters = [*own, *flags.parameters(model, without)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(name, help=summary)(command)


_MODEL = inspect.Parameter(
    "model",
    inspect.Parameter.KEYWORD_ONLY,
    annotation=str,
    default=typer.Argument(
        metavar="MODEL", envvar=env_name("model"), help=ServeSettings.model_fields["model"].description
    ),
)
_URL = inspect.Parameter(
    "url",
    inspect.Parameter.KEYWORD_ONLY,
    annotation=str,
    default=typer.Argument(metavar="URL", envvar=env_name("url"), help=TopSettings.model_fields["url"].description),
)
_LISTENER = inspect.Parameter(
    "listener_fd", inspect.Parameter.KEYWORD_ONLY, annotation=int | None, default=typer.Option(None, hidden=True)
)

_add_command(
    "serve", "Serve a model on this machine: a gateway and its workers.", "kvferry.serve", ServeSettings, _MODEL
)
_add_command("top", "Watch a fleet in the terminal.", "kvferry.top.main", TopSettings, _URL)
_add_command("gateway", "Run the OpenAI-compatible gateway.", "kvferry_gateway.main", GatewaySettings, _LISTENER)
_add_command("prefill", "Run a prefill worker.", "kvferry_prefill.main", WorkerSettings, _LISTENER)
_add_command("decode", "Run a decode worker.", "kvferry_decode.main", WorkerSettings, _LISTENER)
_add_command("operator", "Run the Kubernetes operator.", "kvferry_operator.main", OperatorSettings)


def main() -> None:
    try:
        app(prog_name="kvferry")
    except SetupError as error:
        sys.exit(f"{ERROR_PREFIX}{error}")
