"""The search itself, over made-up histories."""

import math
import random

import pytest

from gm.bisect.search import in_line, search

POINTS = [str(number) for number in range(1, 51)]


def run(parents, bad, skipped=()):
    asked = []

    def judge(point, _):
        asked.append(point)
        return "skip" if point in skipped else "bad" if point in bad else "good"

    return search("0", parents, judge), asked


def test_a_line_of_50_takes_at_most_six_runs():
    for at, first in enumerate(POINTS):
        found, asked = run(in_line("0", POINTS), POINTS[at:])
        assert (found.last_good, found.suspects) == (str(at), (first,))
        assert len(asked) <= math.ceil(math.log2(50))


def test_a_long_stretch_that_cannot_run_is_not_walked():
    found, asked = run(in_line("0", POINTS), POINTS[43:], skipped=POINTS[14:36])
    assert found.suspects == ("44",) and len(asked) <= 6 + 3  # log2(50), and log3(22)


def test_skips_before_the_first_failure_stay_suspects():
    found, _ = run(in_line("0", POINTS), POINTS[20:], skipped=["20", "21"])
    assert (found.last_good, found.suspects) == ("19", ("20", "21", "22"))


@pytest.mark.parametrize("share_skipped", [0, 0.3])
def test_the_culprit_is_always_a_suspect_among_merges(share_skipped):
    draw = random.Random(0)
    for _ in range(200):
        parents = {
            p: draw.sample(["0", *POINTS[:at]][-6:], min(at + 1, draw.choice([1, 2]))) for at, p in enumerate(POINTS)
        }
        parents["tip"] = POINTS
        bad = [culprit := draw.choice(POINTS)]
        for point in parents:
            bad += [point] * bool(set(parents[point]) & set(bad))
        skipped = {point for point in POINTS if draw.random() < share_skipped}
        found, asked = run(parents, bad, skipped)
        assert culprit in found.suspects and set(found.suspects[:-1]) <= skipped and found.last_good not in bad
        assert len(asked) == len(set(asked))
