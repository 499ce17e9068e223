"""Running cases while showing each result, so that a run which is stopped has still told what it found."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import msgspec
import typer

from gm.activity import Observer, observed_by
from gm.cli import journal
from gm.cli.shared import print_json, quiet_stdout
from gm.cli.stopping import INTERRUPTED, stoppable
from gm.lanes.dispatch import dispatch
from gm.report.terminal import Ticker, print_failure_aside, progress, say
from gm.result import Result
from gm.store.store import Store
from gm.workflows.request import Placement, Request

if TYPE_CHECKING:
    from gm.workflows.accept.rehearsal import Rehearsals


class LiveReport(Observer):
    def __init__(
        self,
        *,
        as_json: bool,
        strict: bool = False,
        ticker: Ticker | None = None,
        on_stop: Callable[[Sequence[Result]], None] | None = None,
    ) -> None:
        """Without a `ticker`, only failures are shown. `on_stop` gets the results of a run that is stopped."""
        self._as_json, self._strict, self._ticker, self._on_stop = as_json, strict, ticker, on_stop
        self._finished: list[Result] = []
        self._running: str | None = None
        self._rehearsals: Rehearsals | None = None

    def run(self, store: Store, request: Request, placement: Placement) -> list[Result]:
        try:
            with stoppable(self._stop), quiet_stdout(self._as_json), observed_by(self), progress() as advance:

                def step(done: int, total: int, name: str) -> None:
                    self._running = name
                    advance(done, total, name)

                def found(result: Result) -> None:
                    self._finished.append(result := self._judged(store, request, result))
                    journal.note(journal.ResultEntry(msgspec.Raw(msgspec.json.encode(result))))
                    if self._ticker:
                        self._ticker.show(result)
                    elif not (request.policy.records and result.status == "missing"):
                        print_failure_aside(result)

                results = dispatch(store, request, placement, step, lambda text: say(text, error=True), found)
        except KeyboardInterrupt:
            self._stop()
            raise typer.Exit(INTERRUPTED) from None
        return [self._judged(store, request, result) for result in results]

    def hears(self, notice: str) -> None:
        say(notice, style="yellow", error=True)

    def _judged(self, store: Store, request: Request, result: Result) -> Result:
        if result.status == "fail" and result.candidates and not result.open_choice and not request.policy.records:
            from gm.workflows.accept.rehearsal import Rehearsals  # it imports torch, which a lane's caller may not need

            self._rehearsals = self._rehearsals or Rehearsals(store)
            result = self._rehearsals.with_choices(result)
        return result.strictly() if self._strict else result

    def _stop(self) -> None:
        """The reports get an error beside what was finished, so that none of them reads as a pass."""
        finished, where = list(self._finished), f" while it ran {self._running}" if self._running else ""
        message = f"Interrupted{where}. The rest was not checked. Candidates that were finished stay pending."
        if self._on_stop:
            self._on_stop([*finished, Result(case="gm", precision=None, status="error", message=message)])
        if self._as_json:
            print_json({"results": finished, "error": message})
        elif self._ticker:
            self._ticker.sum_up(finished)
        say(f"error: {message}", style="red", error=True)
