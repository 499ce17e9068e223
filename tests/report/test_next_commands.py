"""Each kind of `next:` command is run as it was printed, and must do what its line says."""

import re
import shlex
import shutil
import sys

import pytest
from sandbox import Sandbox, another_torch
from troubles import add_lanes

pytestmark = pytest.mark.extras
CASE = """
@gm.case(name={name!r}, {options})
def net():
    model = gm.seeded(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)), seed={seed}).eval()
    model[1].forward = lambda x: {middle}
    return model, gm.randn(32, 8)


@gm.case
def bystander():
    return torch.exp, gm.randn(8)
"""
TEST = """
def test_net(golden):
    model = gm.seeded(nn.Linear(8, 8))
    {check}
"""
NEWER = "99.0.0"
FAULTY_OPERATOR = """
def tanh(x):
    return x.tanh() + 0.01 * (x.dtype == torch.float32 and torch.backends.mkldnn.enabled)


if not hasattr(torch.ops.faulty, "tanh"):
    torch.faulty = torch.library.Library("faulty", "DEF")  # the operator lasts as long as this object
    torch.faulty.define("tanh(Tensor x) -> Tensor")
    torch.faulty.impl("tanh", tanh, "CPU")
"""


@pytest.fixture(params=["net", "-dash"])
def name(request):
    return request.param


def declare(project, name, middle="x.tanh()", seed=0, options=""):
    project.cases(CASE.format(name=name, middle=middle, seed=seed, options=options))


def changed(project, name, **change):
    declare(project, name)
    project.record()
    declare(project, name, **change)


def printed(done, words):
    """The command of the `next:` line that has these words."""
    found = re.search(rf"next: .*{re.escape(words)}.*?: ((?:gm|pytest) .*)", done.out)
    assert found, done.text
    return shlex.split(found[1])


def follow(project, done, words):
    program, *arguments = printed(done, words)
    return (project.gm if program == "gm" else project.pytest)(*arguments).expect(0)


def standing(project, name):
    """The number of a case's revision, and how many of its goldens are divergent."""
    (case,) = (case for case in project.gm("status", "--json").json["cases"] if case["case"] == name)
    return int(case["revision"].partition("-")[0]), sum(golden["divergent"] for golden in case["goldens"])


SUPERSEDED, DIVERGED = (2, 0), (1, 1)


@pytest.mark.parametrize("name", ["net", "-dash", "-[a b]*"])
def test_recording_what_is_missing_and_nothing_else(project, name):
    project.cases('@gm.case(name="-ab")\ndef similar():\n    return torch.exp, gm.randn(8)', "goldens/more.py")
    declare(project, name)
    missing = project.gm("verify", "--", name).expect(1)
    follow(project, missing, "To record it")
    assert [case["case"] for case in project.gm("status", "--json").json["cases"]] == [name]


@pytest.mark.slow
def test_recording_an_exact_golden(project, name):
    changed(project, name)
    with another_torch(NEWER):
        follow(project, project.gm("verify", "--exact", "--", name).expect(1), "To record it")
        project.gm("verify", "--exact", "--", name).expect(0)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--no-diagnose",)])
def test_a_change_that_is_meant(project, name, flags):
    changed(project, name, middle="x.relu()")
    follow(project, project.gm("verify", *flags).expect(1), "If it is meant")
    project.gm("verify").expect(0)
    assert standing(project, name) == SUPERSEDED


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "words", "after"),
    [
        ("verify", "If the case changed", SUPERSEDED),
        ("verify", "If this version draws other values", DIVERGED),
        ("verify --no-diagnose", "If only this environment differs", DIVERGED),
        ("regenerate", "If the case changed", SUPERSEDED),
        ("regenerate", "If only this environment differs", DIVERGED),
        ("regenerate --diverge", "needs a reason", DIVERGED),
        ("regenerate --supersede", "needs a reason", SUPERSEDED),
    ],
)
def test_the_choice_under_another_torch(project, name, command, words, after):
    changed(project, name, seed=1)
    with another_torch(NEWER):
        follow(project, project.gm(*command.split()).expect(1), words)
        project.gm("verify").expect(0)
    assert standing(project, name) == after


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), "needs a reason"),
        (("--diverge",), "needs a reason"),
        (("--diverge", "-m", "why"), "Only --supersede"),
        (("--no-diagnose",), "Only --supersede"),
    ],
)
def test_a_pending_change_on_the_baselines_key(project, name, flags, words):
    changed(project, name, middle="x.relu()")
    pending = project.gm("regenerate", *flags).expect(1)
    assert "--diverge" not in pending.out
    follow(project, pending, words)
    assert standing(project, name) == SUPERSEDED


def test_the_one_open_choice_names_the_artifact(project, name, tmp_path):
    changed(project, name, middle="x.relu()")
    project.gm("verify").expect(1)
    artifact = shutil.move(project.root / "goldens/.pending", tmp_path / "from ci")
    pending = project.gm("accept", "--from", artifact, "-m", "why", "--diverge").expect(1)
    project.gm("reject").expect(0)
    follow(project, pending, "Only --supersede")
    assert standing(project, name) == SUPERSEDED


def test_only_diverging_is_open_while_a_lane_passes(project, name):
    declare(project, name, middle="x.tanh() * float(os.environ.get('SCALE', 1))")
    setup = "import os, torch\ntorch.__version__ = os.environ.get('TORCH', torch.__version__)\n"
    project.write("goldens/cases.py", setup + (project.root / "goldens/cases.py").read_text())
    project.record()
    add_lanes(project, '[tool.gm.lanes.good]\n[tool.gm.lanes.odd]\nenv = { SCALE = "2", TORCH = "1.0.0" }')
    follow(project, project.gm("regenerate", "--all-lanes", "-m", "why").expect(1), "Only --diverge")
    assert standing(project, name) == DIVERGED


def test_a_failure_in_a_lane_is_recorded_there(project, name):
    changed(project, name, middle="x.tanh() * float(__import__('os').environ.get('SCALE', 1))")
    add_lanes(project, '[tool.gm.lanes.odd]\nenv = { SCALE = "2" }')
    follow(project, project.gm("verify", "--lane", "odd").expect(1), "If it is meant")
    assert standing(project, name) == SUPERSEDED


@pytest.mark.slow
def test_accepting_after_a_review(project, name):
    changed(project, name, middle="x.relu()")
    project.gm("verify").expect(1)
    follow(project, project.gm("review", "--", f"{name[:2]}*").expect(0), "To accept")
    assert standing(project, name) == SUPERSEDED and not project.pending()


@pytest.mark.slow
def test_a_fault_of_the_backend(project, name):
    changed(project, name, middle="torch.ops.faulty.tanh(x)")
    project.cases(FAULTY_OPERATOR, "goldens/faulty.py")
    with another_torch(NEWER):
        failed = project.gm("verify").expect(1)
        assert "DIR/repro.py shows the difference" in project.gm(*printed(failed, "upstream")[1:]).expect(1).out
        assert "torch.ops.faulty.tanh" in (project.root / "DIR/repro.py").read_text()
        follow(project, failed, "To accept it for this environment")
        project.gm("verify").expect(0)
    assert standing(project, name) == DIVERGED


@pytest.mark.slow
def test_measuring_the_spread(project, name):
    unordered = "sum(x / 8 + 1e3 * at for at in __import__('random').Random().sample([-7, -5, -3, -1, 1, 3, 5, 7], 8))"
    changed(project, name, middle=f"({unordered}).tanh()")
    follow(project, project.gm("verify").expect(1), "measure the spread")
    assert standing(project, name) == SUPERSEDED


def assert_all_advice_is_taken(project, done, tmp_path):
    """Each command runs in a copy of the project. One that only looks leads on to its own advice."""
    commands = dict.fromkeys(re.findall(r"^ *(?:next|to see).*?: gm (.*)", done.out, re.MULTILINE))
    assert commands or "cannot be recorded" in done.out, done.text
    for number, words in enumerate(map(shlex.split, commands)):
        copy = Sandbox(shutil.copytree(project.root, tmp_path / str(number) / "project"))
        if words[0] in ("review", "verify"):
            assert_all_advice_is_taken(copy, copy.gm(*words), tmp_path / str(number))
        else:
            copy.gm(*words).expect(0)
            copy.gm("verify").expect(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("middle", "command"),
    [
        ("x.relu()", "verify --no-diagnose"),
        ("x.relu()", "verify --no-diagnose --precision bf16"),
        ("x.relu()", "regenerate --no-diagnose"),
        ("x.relu()", "pytest"),
        ("x.log()", "diagnose net"),
    ],
)
def test_advice_for_one_precision_holds_for_the_whole_case(project, tmp_path, middle, command):
    declare(project, "net", options='precisions=("fp32", "bf16")')
    project.record()
    declare(project, "net", middle, options='precisions=("fp32", "bf16")')
    done = project.pytest("--gm-cases") if command == "pytest" else project.gm(*command.split())
    assert_all_advice_is_taken(project, done.expect(1), tmp_path / "copies")


def test_a_review_says_how_to_take_what_other_code_made(project):
    declare(project, "net")
    project.record()
    project.commit("Record")
    declare(project, "net", middle="x.relu()")
    project.gm("verify").expect(1)
    declare(project, "net")
    follow(project, project.gm("review").expect(0), "though other code made it")
    assert standing(project, "net") == SUPERSEDED


def test_replacing_an_import_of_another_structure(project, name):
    declare(project, name)
    project.run(sys.executable, "-c", "import numpy; numpy.save('old.npy', numpy.ones(3, 'float32'))").expect(0)
    project.gm("import", "--", name, "old.npy").expect(0)
    follow(project, project.gm("verify", "--", name).expect(1), "Else")
    project.gm("verify", "--", name).expect(0)


@pytest.mark.parametrize("file", ["test_net.py", "-dash_test.py"])
@pytest.mark.parametrize(
    "check",
    [
        "golden.run(lambda x: model(x) * {}, gm.randn(8, 8), tolerance=0)",
        "golden.check(model(gm.randn(8, 8)) * {}, tolerance=0)",
    ],
    ids=["run", "values"],
)
def test_a_test_that_fails_by_its_last_bit(project, file, check):
    project.cases(TEST.format(check=check.format(1)), file)
    follow(project, project.pytest().expect(1), "To record it")
    project.cases(TEST.format(check=check.format("(1 + 2**-23)")), file)
    follow(project, project.pytest().expect(1), "If it is meant")
    assert standing(project, f"{file}::test_net") == SUPERSEDED and not project.pending()


def test_the_tolerance_that_an_unstable_output_is_advised(project):
    case = """
    @gm.case({})
    def image():
        return lambda x: {{"scores": x.exp(), "pixels": (x.exp() * 1e5).round().int()}}, gm.rand(4096)
    """
    project.cases(case.format(""))
    refused = project.gm("regenerate", "--json").expect(1).result
    project.cases(case.format(re.search(r"tolerance=\{.*\}", refused["message"])[0]))
    project.record()
