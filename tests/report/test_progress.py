"""A slow case says how far it has come."""

import itertools
import re

import pytest

from gm import activity, progress
from gm.progress import Clock

RUN = """
def train(layer):
    def run(batches):
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        for x in batches:
            loss = layer(x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss
    return run, gm.randn(5, 4, 8)
"""
AT_ONCE = "import gm.activity as a\na._QUIET = a._EVERY = a._LOG_EVERY = 0\n"


def test_the_time_left_follows_from_the_passes_so_far(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    clock = Clock()
    clock.is_run = True

    def run(kind, steps, seconds):
        clock.start(kind)
        for _ in range(steps):
            now[0] += seconds
            clock.step()

    run("real", 4, 1)
    assert clock.stage().text() == "pass 1, step 5"
    run("real", 10, 1)
    clock.end()
    clock.expect({"float64": 3, "real": 2})
    run("float64", 2, 4)
    assert clock.stage().text() == "pass 3 in float64, step 3 of 10, about 2 min left"
    assert clock.stage().left == 8 * 4 + 2 * 40 + 2 * 10


def test_a_log_gets_lines_only_from_slow_work(project, monkeypatch):
    project.cases(RUN + "@gm.case\ndef slow():\n    return train(gm.seeded(nn.Linear(8, 8)))")
    monkeypatch.setattr(activity, "_QUIET", 1e9)
    project.record()
    assert "slow:" not in project.gm("verify", "--deep").expect(0).err
    for name in ("_QUIET", "_EVERY", "_LOG_EVERY"):
        monkeypatch.setattr(activity, name, 0)
    done = project.gm("verify", "--deep", "--json").expect(0)
    assert done.result["status"] == "pass"
    assert re.search(r"^slow: pass \d in float64, step 4 of 5", done.err, re.MULTILINE)
    numbers = [int(number) for number in re.findall(r"pass (\d+)", done.err)]
    assert all(0 <= later - earlier <= 1 for earlier, later in itertools.pairwise(numbers))


@pytest.mark.parametrize(("flag", "is_shown"), [("-v", True), ("-q", False)])
@pytest.mark.extras
def test_pytest_shows_it_when_verbose(project, flag, is_shown):
    test = "def test_run(golden):\n    golden.run(*train(gm.seeded(nn.Linear(8, 8))))"
    project.cases(AT_ONCE + RUN + test, "test_run.py")
    assert ("gm: pass 3" in project.pytest("--gm-regenerate", flag).expect(0).out) == is_shown
