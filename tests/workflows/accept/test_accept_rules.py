"""The accept rules as a table. A golden's contents are one number, and two disagree if they are over 1 apart."""

from dataclasses import dataclass, field

import pytest

from gm.fallback import baseline_of, holder_of, select
from gm.key import Key
from gm.result import Difference
from gm.schema import BASELINE, FORMAT, Entry, Meta, Provenance
from gm.workflows.accept.outcomes import CandidateFacts, Held, Stale, Superseding, Written
from gm.workflows.accept.rules import rule_on
from gm.workflows.request import Decision, LanePass

KEYS = {
    "cpu": Key(backend="cpu", arch="x86_64", torch="2.1", precision="fp32"),
    "newer": Key(backend="cpu", arch="x86_64", torch="2.2", precision="fp32"),
    "gpu": Key(backend="cuda", arch="sm_90", torch="2.1", precision="fp32"),
    "newer gpu": Key(backend="cuda", arch="sm_90", torch="2.2", precision="fp32"),
}


def golden(key, value, *, revision="1-a", origin="run", divergent=False):
    meta = Meta(
        format=FORMAT,
        case="net",
        key=KEYS[key],
        revision=revision,
        origin=origin,
        divergent=divergent,
        md5=f"{value}/{key}/",
    )
    return Entry(BASELINE if key == "cpu" else KEYS[key].slug, 1, meta)


@dataclass
class Made:
    """A candidate, made against the row's goldens unless `against` gives others."""

    key: str
    value: float
    cause: str | None = None
    origin: str = "run"
    options: str = ""
    baseline_only: bool = False
    against: list | None = None

    def facts(self, goldens):
        goldens, key = goldens if self.against is None else self.against, KEYS[self.key]
        baseline, holder, selection = baseline_of(goldens), holder_of(goldens, key), select(goldens, key)
        md5 = f"{self.value}/{self.key}/{self.options}"
        provenance = Provenance(
            case="net",
            md5=md5,
            revision=baseline and baseline.meta.revision,
            against=selection.entry.stamp if selection and not self.baseline_only else None,
            replaces=holder and holder.meta.md5,
            can_be_baseline=key.backend == "cpu",
            baseline_only=self.baseline_only,
            cause=self.cause,
        )
        return CandidateFacts(self.key, key, self.origin, md5, provenance)


def disagree(candidate, md5):
    distance = abs(float(candidate.md5.partition("/")[0]) - float(md5.partition("/")[0]))
    return [Difference(path="output", kind="values", ratio=distance)] if distance > 1 else []


def amend(candidate, md5):
    return f"{md5.rpartition('/')[0]}/{candidate.md5.rpartition('/')[2]}"


def described(outcome):
    words = [type(outcome).__name__]
    if isinstance(outcome, Held):
        words += [outcome.needs, outcome.open_choice, outcome.ruled_out and f"({outcome.ruled_out.why})"]
    if isinstance(outcome, Written):
        words.append(outcome.entry.meta.divergent and "divergent")
    if isinstance(outcome, Superseding):
        words += [outcome.entry.meta.revision.partition("-")[0], outcome.left_stale and f"{outcome.left_stale} stale"]
    if isinstance(outcome, Stale):
        words.append(outcome.moved)
    return f"{outcome.candidate.name}: {' '.join(filter(None, words))}"


@dataclass
class Row:
    goldens: list
    candidates: list
    outcomes: list
    decision: Decision = field(default_factory=Decision)
    files_left: int = 0


def passed_in_lane(key, choice=None):
    return Decision("why", choice, lane_passes={"net": (LanePass("other", KEYS[key]),)})


BASE = [golden("cpu", 0)]
WITH_GPU = [*BASE, golden("gpu", 0.9)]
DIVERGED = [*BASE, golden("gpu", 5, divergent=True)]
WHY, SUPERSEDE, DIVERGE = Decision("why"), Decision("why", "supersede"), Decision("why", "diverge")
CHANGED_ON_GPU = [Made("gpu", 5, "model"), Made("cpu", 5, baseline_only=True)]

TABLE = {
    "the first result is the baseline": Row([], [Made("cpu", 0)], ["cpu: Superseding 1"]),
    "a GPU's first result brings its baseline": Row(
        [], [Made("gpu", 0), Made("cpu", 0, baseline_only=True)], ["cpu: Superseding 1", "gpu: Written"]
    ),
    "and is refused without it": Row([], [Made("gpu", 0)], ["gpu: NoBaseline"], files_left=1),
    "the newest CPU makes the best baseline": Row(
        [], [Made("cpu", 0), Made("newer", 0)], ["newer: Superseding 1", "cpu: Written"]
    ),
    "agreeing with its own golden changes nothing": Row(BASE, [Made("cpu", 0.5)], ["cpu: Unchanged"]),
    "a new key that agrees needs no reason": Row(BASE, [Made("gpu", 0.5)], ["gpu: Written"]),
    "nor do new options": Row(BASE, [Made("cpu", 0, options="bf16")], ["cpu: Written"]),
    "which reach the baseline from another key": Row(
        BASE, [Made("newer", 0, options="bf16")], ["newer: Amending", "newer: Written"]
    ),
    "a change needs a reason": Row(BASE, [Made("cpu", 5, "model")], ["cpu: Held reason"], files_left=1),
    "and then supersedes by default": Row(WITH_GPU, [Made("cpu", 5, "model")], ["cpu: Superseding 2 1 stale"], WHY),
    "also from a GPU": Row(BASE, CHANGED_ON_GPU, ["cpu: Superseding 2", "gpu: Written"], WHY),
    "whose baseline waits with it": Row(BASE, CHANGED_ON_GPU, ["gpu: Held reason"], files_left=2),
    "a result that agrees waits for one that does not": Row(
        BASE, [Made("cpu", 5, "model"), Made("gpu", 0)], ["cpu: Held reason", "gpu: Held"], files_left=2
    ),
    "an unknown cause has no default": Row(BASE, [Made("cpu", 5, "unknown")], ["cpu: Held choice supersede"], WHY, 1),
    "except for values on the baseline's key": Row(
        [golden("cpu", 0, origin="values")], [Made("cpu", 5, "unknown", "values")], ["cpu: Superseding 2"], WHY
    ),
    "other libraries have no default": Row(BASE, [Made("newer", 5, "weights")], ["newer: Held choice"], WHY, 1),
    "unless the golden that failed has them": Row(
        [*BASE, golden("newer", 0)], [Made("newer", 5, "weights")], ["newer: Superseding 2"], WHY
    ),
    "and is not divergent": Row(
        [*BASE, golden("newer", 3, divergent=True)], [Made("newer", 5, "weights")], ["newer: Held choice"], WHY, 1
    ),
    "a choice without a reason is remembered": Row(
        BASE, [Made("newer", 5)], ["newer: Held reason diverge"], Decision(None, "diverge"), 1
    ),
    "diverging marks the golden": Row(BASE, [Made("gpu", 5, "backend")], ["gpu: Written divergent"], DIVERGE),
    "agreeing with a divergent golden inherits the mark": Row(
        DIVERGED, [Made("newer gpu", 5)], ["newer gpu: Written divergent"]
    ),
    "coming back to the baseline needs a reason": Row(DIVERGED, [Made("gpu", 0)], ["gpu: Held reason"], files_left=1),
    "and clears the mark": Row(DIVERGED, [Made("gpu", 0)], ["gpu: Written"], WHY),
    "small drifts do not add up": Row(WITH_GPU, [Made("newer gpu", 1.8)], ["newer gpu: Held choice"], WHY, 1),
    "the baseline's key cannot diverge": Row(
        BASE, [Made("cpu", 5, "model")], ["cpu: Held choice supersede (own key)"], DIVERGE, 1
    ),
    "a GPU cannot supersede against its own CPU": Row(
        BASE,
        [Made("gpu", 5, "backend"), Made("cpu", 0, baseline_only=True)],
        ["gpu: Held choice diverge (disagrees with the new baseline too)"],
        SUPERSEDE,
        2,
    ),
    "other versions may disagree with a new baseline": Row(
        BASE,
        [Made("cpu", 5, "model"), Made("newer", 9, "model")],
        ["cpu: Superseding 2", "newer: Held choice diverge (other versions)"],
        WHY,
        1,
    ),
    "a lane that passes rules superseding out": Row(
        BASE, [Made("newer", 5)], ["newer: Held choice diverge (a lane passes)"], passed_in_lane("cpu", "supersede"), 1
    ),
    "and one with the same key rules out both": Row(
        BASE, [Made("cpu", 5, "model")], ["cpu: LaneConflict"], passed_in_lane("cpu"), 1
    ),
    "two for one key that agree count once": Row(BASE, [Made("gpu", 0), Made("gpu", 0.5)], ["gpu: Written"]),
    "two that disagree are refused": Row(BASE, [Made("gpu", 0), Made("gpu", 5)], ["gpu: Conflict"] * 2, WHY, 2),
    "an import is superseded on request, though the values agree": Row(
        [golden("cpu", 0, origin="imported")], [Made("cpu", 0)], ["cpu: Superseding 2"], SUPERSEDE
    ),
    "made under another revision": Row(
        BASE, [Made("gpu", 0, against=[golden("cpu", 0, revision="0-z")])], ["gpu: Stale revision"], WHY, 1
    ),
    "which does not matter if it is fresh and agrees": Row(
        BASE, [Made("gpu", 0, against=[golden("cpu", 5, revision="0-z")])], ["gpu: Written"], Decision(is_fresh=True)
    ),
    "judged against a golden that has changed": Row(
        BASE, [Made("gpu", 0, against=[golden("cpu", 0.1)])], ["gpu: Stale golden"], WHY, 1
    ),
    "overtaken by a golden for its key": Row(WITH_GPU, [Made("gpu", 5, against=BASE)], ["gpu: Stale holder"], WHY, 1),
    "that says the same": Row(WITH_GPU, [Made("gpu", 0.9, against=BASE)], ["gpu: Unchanged"]),
}


@pytest.mark.parametrize("row", TABLE.values(), ids=TABLE)
def test_the_accept_rules(row):
    candidates = [made.facts(row.goldens) for made in row.candidates]
    ruling = rule_on(tuple(row.goldens), candidates, row.decision, disagree, amend)
    assert [described(outcome) for outcome in ruling.outcomes] == row.outcomes
    assert len(candidates) - len(ruling.done) == row.files_left
    assert bool(ruling.writes) == any(word in "".join(row.outcomes) for word in ("Written", "Superseding", "Amending"))
    assert all(entry in ruling.entries for entry in ruling.writes)
