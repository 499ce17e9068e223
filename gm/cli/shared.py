"""What commands have in common: their options, their error handling and their two forms of output."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import msgspec
import typer

from gm.cli import journal
from gm.cli.reports import write_reports
from gm.cli.stopping import INTERRUPTED
from gm.errors import GmError, UsageError
from gm.key import PRECISIONS, Precision, parse_precision
from gm.requirement import Selector
from gm.variant import BUILT_IN_FORMS, EAGER

if TYPE_CHECKING:
    from gm.choice import Choice
    from gm.result import Result
    from gm.store.store import Store
    from gm.workflows.request import Decision

_CANNOT_RUN = 2


def open_store() -> Store:
    from gm.config import Project
    from gm.store.store import Store

    return Store(Project.find())


def _complete_case(incomplete: str) -> list[str]:
    try:
        return [case for case in open_store().scan()[0] if case.startswith(incomplete)]
    except GmError:
        return []


def _complete_from(*words: str) -> Callable[[str], list[str]]:
    def complete(incomplete: str) -> list[str]:
        return [word for word in words if word.startswith(incomplete)]

    return complete


Case = Annotated[str, typer.Argument(metavar="CASE", help="A case's name, or a glob.", autocompletion=_complete_case)]
Cases = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="CASE", help="Names or globs. Default: all.", autocompletion=_complete_case, show_default=False
    ),
]
SomeCases = Annotated[list[str], typer.Argument(metavar="CASE", help="Names or globs.", autocompletion=_complete_case)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Device = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="cpu, cuda, cuda:1, mps or xpu. Default: GM_DEVICE, else the accelerator if there is one.",
        autocompletion=_complete_from("cpu", "cuda", "mps", "xpu"),
    ),
]
Precisions = Annotated[
    list[str] | None,
    typer.Option(
        "--precision",
        metavar="P",
        help="fp32, tf32, fp16 or bf16; repeat for several. Default: all that a case declares.",
        autocompletion=_complete_from(*PRECISIONS),
    ),
]
Forms = Annotated[
    list[str] | None,
    typer.Option(
        "--form",
        metavar="NAME",
        help="Only this form, or `eager`; repeat for several. Default: all that a case declares.",
        autocompletion=_complete_from(EAGER, *BUILT_IN_FORMS),
    ),
]
Cuda = Annotated[
    list[str] | None, typer.Option(metavar="VERSION", help="On a GPU under this CUDA version, such as 11.6 or cu116.")
]
Sm = Annotated[
    list[str] | None, typer.Option("--sm", metavar="SM", help="On a GPU of this compute capability, such as 86 or 8.6.")
]
Torch = Annotated[list[str] | None, typer.Option(metavar="VERSION", help="Under this torch version, such as 2.11.")]
Reason = Annotated[
    str | None, typer.Option("-m", "--reason", metavar="TEXT", help="Why a golden changes. It is kept in the pointer.")
]
Supersede = Annotated[bool, typer.Option("--supersede", help="The case changed: open a new revision.")]
Diverge = Annotated[bool, typer.Option("--diverge", help="This environment really differs: mark its golden divergent.")]


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Turn gm's errors into a message and exit code 2. With --json, standard output is one object even then."""

    @functools.wraps(function)
    def guarded(**arguments: Any) -> None:
        as_json = bool(arguments.get("as_json"))
        pages = (path and os.fsencode(path.absolute()) for path in map(arguments.get, ("html", "junit")))
        journal.note(journal.Asked(as_json, *pages))
        stop = functools.partial(_stop, as_json=as_json, html=arguments.get("html"), junit=arguments.get("junit"))
        try:
            function(**arguments)
        except (typer.Exit, typer.Abort, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            stop("Interrupted.", INTERRUPTED)
        except SystemExit as error:  # a command ends by `typer.Exit`, so this is the user's code
            if isinstance(error.__context__, BrokenPipeError):  # or Rich's answer to a reader that has gone
                raise typer.Exit(1) from None
            traceback.print_exc()
            stop(f"The code above raised {error!r}. Take that out, and run the command again.", 1)
        except (GmError, OSError) as error:
            stop(str(error), _CANNOT_RUN)
        except Exception as error:  # Python's own exit code, 1, would read as a failed check
            traceback.print_exc()
            stop(f"gm has a bug: {error!r}. Please report it with the traceback above.", _CANNOT_RUN)

    return guarded


def emit(value: object, as_json: bool, lines: Callable[[], Iterable[str]], code: int = 0) -> NoReturn:
    if as_json:
        print_json(value)
    else:
        from gm.report.text import printable

        print(printable("\n".join(lines())))
    raise typer.Exit(code)


def emit_results(
    results: Sequence[Result],
    as_json: bool,
    *,
    full: bool = False,
    sources: Sequence[str] = (),
    are_shown: bool = False,
) -> NoReturn:
    from gm.report.terminal import print_results, say
    from gm.result import exit_code

    if as_json:
        print_json({"results": results})
    elif not are_shown:
        print_results(results, full=full, sources=sources)
    if exit_code(results) == _CANNOT_RUN:
        say(
            "Nothing was checked: no case has a precision, a form and a device that are all asked for and here.",
            error=True,
        )
    raise typer.Exit(exit_code(results))


def print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
    sys.stdout.flush()


@contextlib.contextmanager
def quiet_stdout(as_json: bool) -> Iterator[None]:
    """Send what cases print to standard error, even from C, so that it cannot spoil the JSON."""
    if not as_json:
        yield
        return
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def precisions_of(texts: Sequence[str] | None) -> tuple[Precision, ...]:
    return tuple(parse_precision(word.strip()) for text in texts or () for word in text.split(","))


def forms_of(texts: Sequence[str] | None) -> tuple[str, ...]:
    return tuple(word.strip() for text in texts or () for word in text.split(","))


def selector_of(cuda: list[str] | None, sm: list[str] | None, torch: list[str] | None) -> Selector:
    """They are lists only so that a second value is noticed: a plain option would drop the first in silence."""
    if any(len(set(values or ())) > 1 for values in (cuda, sm, torch)):
        raise UsageError("Give --cuda, --sm and --torch one value each. For several environments, repeat --lane.")
    if not all(value.strip() for values in (cuda, sm, torch) for value in values or ()):  # as from an unset variable
        raise UsageError("--cuda, --sm and --torch need a value, and one is empty.")
    return Selector.parse(*(values[0] if values else None for values in (cuda, sm, torch)))


def decision_of(reason: str | None, supersede: bool, diverge: bool) -> Decision:
    from gm.workflows.request import Decision

    if supersede and diverge:
        raise UsageError(
            "Give --supersede if the case changed, or --diverge if only this environment differs, not both."
        )
    choice: Choice | None = "supersede" if supersede else "diverge" if diverge else None
    return Decision((reason or "").strip() or None, choice)


def is_interactive(as_json: bool) -> bool:
    return not as_json and sys.stdin.isatty() and sys.stdout.isatty()


def _stop(message: str, code: int, *, as_json: bool, html: Path | None, junit: Path | None) -> NoReturn:
    """The reports get the error too, or those of an earlier run would read as this one's."""
    from gm.report.terminal import say
    from gm.result import Result

    write_reports(None, [Result(case="gm", precision=None, status="error", message=message)], html, junit)
    say(f"error: {message}", style="red", error=True)
    if as_json:
        print_json({"results": [], "error": message})
    raise typer.Exit(code)
