"""Eight processes in one checkout lose nothing."""

import mishaps
import pytest
from sandbox import another_torch

from gm.store.pending import CandidateFile

PROCESSES = 8


def at_once(box, scripts):
    """Each script is a torch version to pass for, and commands. Returns what each command gave."""
    barrier, finished = mishaps.PROCESSES.Barrier(len(scripts)), mishaps.PROCESSES.SimpleQueue()
    children = [mishaps.start(box, play, script, barrier, finished) for script in scripts]
    done = [one for _ in children for one in finished.get()]
    for child in children:
        child.join()
    return done


def play(box, script, barrier, finished):
    (version, *commands), done = script, []
    try:
        barrier.wait()
        with another_torch(version):
            done += (box.gm(*command.split(), "--json") for command in commands)
    finally:
        finished.put(done)


def statuses(done):
    return [result["status"] for one in done for result in one.expect(0).results]


def require_tidy(box):
    box.commit("All")
    box.gm("status", "--check").expect(0)
    assert not box.pending() and not (box.root / "goldens/.aside").exists()


@pytest.mark.extras
def test_the_same_cases_are_each_written_once(project):
    for number in range(4):
        project.net(f"net{number}", seed=number)
    done = at_once(project, [("2.0", "regenerate", "verify --exact")] * PROCESSES)
    assert len(statuses(done)) == 4 * 2 * PROCESSES and statuses(done).count("written") == 4
    require_tidy(project)


def test_a_candidate_that_is_taken_and_left_anew_meanwhile_is_no_refusal(project, monkeypatch):
    project.net()
    load = CandidateFile.load

    def raced(file):
        aside = file.path.rename(file.path.with_suffix(".taken"))
        try:
            return load(file)
        finally:
            aside.rename(file.path)

    monkeypatch.setattr(CandidateFile, "load", raced)
    result = project.gm("regenerate", "--json").expect(1).result
    assert result["status"] == "error" and "Run the command again" in result["message"]


def test_eight_keys_of_one_new_case_are_all_kept(project):
    project.net()
    done = at_once(project, [(f"2.{number}", "regenerate", "verify --exact") for number in range(PROCESSES)])
    assert statuses(done) == ["written", "pass"] * PROCESSES
    assert len(list(project.root.glob("goldens/net/*.dvc"))) == PROCESSES
    require_tidy(project)


@pytest.mark.slow
@pytest.mark.extras
def test_eight_environments_supersede_a_case_once(recorded):
    for number in range(PROCESSES):
        with another_torch(f"2.{number}"):
            recorded.gm("regenerate").expect(0)
    recorded.net(activation="GELU()")
    done = at_once(recorded, [(f"2.{number}", "regenerate -m GELU") for number in range(PROCESSES)])
    assert statuses(done) == ["written"] * PROCESSES
    assert "revision: 2-" in (recorded.root / "goldens/net/baseline.safetensors.dvc").read_text()
    for number in range(PROCESSES):
        with another_torch(f"2.{number}"):
            recorded.gm("verify", "--exact").expect(0)
    require_tidy(recorded)


@pytest.mark.extras
def test_checks_in_a_fresh_clone_pass_while_others_record(recorded):
    box = recorded.clone()
    scripts = [(f"3.{number}", *(["verify"] * 3 if number % 2 else ["regenerate"])) for number in range(PROCESSES)]
    assert sorted(statuses(at_once(box, scripts))) == ["pass"] * 12 + ["written"] * 4
    require_tidy(box)


@pytest.mark.parametrize("step", ["open", "load"])
def test_a_candidate_that_is_withdrawn_during_an_accept(recorded, monkeypatch, step):
    from gm.store.pending import CandidateFile

    recorded.net(activation="GELU()")
    recorded.gm("verify").expect(1)
    real, (path,) = getattr(CandidateFile, step), recorded.pending()

    def then_withdrawn(*arguments):
        found = real(*arguments)
        path.unlink()
        return found

    monkeypatch.setattr(CandidateFile, step, then_withdrawn)
    assert "There are no candidates" in recorded.gm("accept", "-m", "GELU").expect(2).err
