"""Results as one self-contained page. Its policy lets it load nothing, and run no script but its own."""

from __future__ import annotations

import base64
import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import resources

import jinja2
from markupsafe import Markup

from gm.report import charts, words
from gm.report.advice import next_steps
from gm.report.findings import findings, heading, title_of
from gm.report.grid import grid
from gm.report.text import changes_since, evidence, place_of, printable, tally
from gm.result import Result, exit_code
from gm.workflows.plots import Plots

# Together these keep the page of 1,000 failing cases to a few megabytes.
PLOTTED = 24  # failures with plots, each of up to 70 kB, and 150 kB more with images
DESCRIBED = 1_000  # failures with a section of their own, each of about 1 kB
_NAMED = 30  # cases that a finding links to: a few lines
_TEXT_LENGTH = 2_000  # characters of any one text: a traceback of about 15 frames


def html_page(results: Sequence[Result], plots_of: Callable[[Result], Plots]) -> bytes:
    """`plots_of` is asked only about the failures that get plots."""
    failures = _varied([(number, result) for number, result in enumerate(results) if result.failed])
    drawable = [(number, result) for number, result in failures if _is_drawable(result)]
    columns, rows = grid(results)
    style, script = _asset("page.css"), _asset("page.js")
    page = _environment().get_template("page.html")
    return page.render(
        verdict=("Passed", "Failed", "Nothing was checked")[exit_code(results)],
        tally=tally(results),
        columns=columns,
        rows=rows,
        failures=failures[:DESCRIBED],
        failed=len(failures),
        findings=findings(results) if len(failures) > 1 else [],
        numbers={id(result): number for number, result in failures[:DESCRIBED]},
        described={number for number, _ in failures[:DESCRIBED]},
        causes=Counter(result.cause or result.status for _, result in failures).most_common(),
        plots={number: plots_of(result) for number, result in drawable[:PLOTTED]},
        plotted=PLOTTED,
        named=_NAMED,
        most_findings=DESCRIBED,
        unplotted={number for number, _ in drawable[PLOTTED:]},
        style=Markup(style),
        script=Markup(script),
        policy=f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}; "
        "base-uri 'none'; form-action 'none'",
    ).encode()


def _varied(failures: list[tuple[int, Result]]) -> list[tuple[int, Result]]:
    """One failure of each finding, then a second of each, so that a hundred alike cannot crowd out the odd one."""
    seen, turns = Counter[str](), {}
    for number, result in failures:
        seen[title := title_of(result)] += 1
        turns[number] = seen[title]
    return sorted(failures, key=lambda failure: turns[failure[0]])


def _is_drawable(result: Result) -> bool:
    has_layers = result.diagnosis is not None and bool(result.diagnosis.layers)
    return (
        has_layers
        or result.step is not None
        or any(difference.kind != "structure" for difference in result.differences)
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"charts": charts, "words": words, "evidence": evidence, "place": place_of, "id": id}
    environment.globals |= {"advice": next_steps, "changes_since": changes_since, "heading": heading}
    return environment


def _shown(value: object) -> object:
    """Every value passes through here before it is escaped. A long text keeps its end, where a traceback's point is."""
    if isinstance(value, float):
        return round(value, 1)
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    half = _TEXT_LENGTH // 2
    return printable(value if len(value) <= _TEXT_LENGTH else f"{value[:half]} […] {value[-half:]}")


def _asset(name: str) -> str:
    return (resources.files("gm.report") / "templates" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
