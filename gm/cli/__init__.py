"""The command line: arguments in, reports out. Each command imports what it needs only when it runs."""

from __future__ import annotations

from typing import Annotated

import typer

from gm.cli import bisect, candidates, history, importing, look, run, setup
from gm.cli.shared import command
from gm.cli.watcher import watched

app = typer.Typer(
    name="gm",
    help="Golden outputs for PyTorch models, by CUDA version, GPU and library versions.\n\n"
    "Exit codes: 0 fine; 1 a check failed or a recording was refused; 2 the command could not run, or checked nothing.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for module in (setup, run, look, bisect, candidates, history, importing):
    for function in module.COMMANDS:
        app.command(function.__name__.rstrip("_"))(command(function))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("gm-goldens"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show gm's version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    with watched():
        app(prog_name="gm")
