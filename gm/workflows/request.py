"""What a run of `gm verify` or `gm regenerate` is asked to do. It travels to other processes as JSON."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeVar

import msgspec

from gm.choice import Choice
from gm.errors import UsageError
from gm.key import Key, Precision
from gm.requirement import Selector
from gm.result import Result
from gm.schema import Value
from gm.variant import EAGER, Variant, form_variants

Mode = Literal["verify", "regenerate", "regenerate failing"]
Progress = Callable[[int, int, str], None]  # steps done, steps in all, and the one that starts
OnResult = Callable[[Result], None]  # gets each result once, as soon as it is final and its candidates are pending
_Item = TypeVar("_Item")


class Policy(Value, frozen=True):
    """How a check treats what it finds."""

    mode: Mode = "verify"
    exact: bool = False  # a fallback is a failure
    diagnose: bool = True
    choice: Choice | None = None
    deep: bool | None = None  # always or never run the deep checks; None for where they are needed
    leaves_candidates: bool = True  # measuring one takes most of a failure's time

    @property
    def records(self) -> bool:
        return self.mode != "verify"


class Shard(Value, frozen=True):
    number: int  # from 1
    total: int

    @classmethod
    def parse(cls, text: str) -> Shard:
        found = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
        if not found or not 1 <= int(found[1]) <= int(found[2]):
            raise UsageError(f"{text!r} is not a shard. Write it like 1/4: the shards of four run from 1/4 to 4/4.")
        return cls(int(found[1]), int(found[2]))

    def of(self, items: Sequence[_Item]) -> Sequence[_Item]:
        """Dealt out in turn, since neighbours by name tend to cost the same."""
        return items[self.number - 1 :: self.total]


class Placement(Value, frozen=True):
    """Where a request runs."""

    selector: Selector = Selector()
    lanes: tuple[str, ...] = ()
    all_lanes: bool = False
    jobs: int | None = None  # None for this process, or for as many workers as a lane sets
    timeout: float | None = None  # minutes for one case
    is_scratch: bool = False  # the project's folder is about to be removed, so no advice may lead there

    @property
    def names_lanes(self) -> bool:
        return self.all_lanes or bool(self.lanes)


class Request(Value, frozen=True):
    policy: Policy = Policy()
    cases: tuple[str, ...] = ()  # globs; empty for all
    device: str | None = None
    precisions: tuple[Precision, ...] = ()  # empty for those that each case declares
    shard: Shard | None = None
    forms: tuple[str, ...] = ()  # empty for all that each case declares
    timeout: float | None = None  # minutes after which a case is stopped, so that its ranks can be stopped sooner
    evidence: bool = False  # `gm diagnose`: the full evidence, and no candidates
    repro: str | None = None  # with `evidence`: the folder for a script that shows a `backend` fault

    @property
    def wants_eager(self) -> bool:
        return not self.forms or EAGER in self.forms

    def lists(self, result: Result) -> bool:
        """The eager model runs for any form, and is listed if it was asked for or is the reason that none ran."""
        return self.wants_eager or result.form is not None or result.failed

    def form_variants(self, declared: Iterable[str], precisions: Sequence[Precision]) -> list[Variant]:
        """A form has no golden, so a recording runs none."""
        return [] if self.policy.records else form_variants(declared, self.forms, precisions)


class LanePass(Value, frozen=True):
    """A check that passed in a lane."""

    lane: str
    key: Key
    divergent: bool = False  # against a divergent golden


class Decision(Value, frozen=True):
    """What a person says about candidates that contradict a golden."""

    reason: str | None = None
    choice: Choice | None = None
    is_fresh: bool = False  # this very command made them, from the code as it is now
    lane_passes: dict[str, tuple[LanePass, ...]] = msgspec.field(default_factory=dict)  # in this command, by case
