"""Lanes in pyproject.toml, and the selectors, as people type them."""

import pytest

from gm.config import Config, Lane, Project
from gm.errors import UsageError
from gm.key import Key
from gm.lanes.protocol import Order
from gm.lanes.resume import signature
from gm.requirement import Selector
from gm.workflows.request import Request

AMPERE = Key(backend="cuda", arch="sm_86", torch="1.13.1", runtime="11.6", cudnn="8.3.2", precision="fp32")
LAPTOP = Key(backend="cpu", arch="x86_64", torch="2.10.0", precision="fp32")


def lane(folder, text, name="one"):
    (folder / "pyproject.toml").write_text(f"[tool.gm]\nmax-git-mb = 2.5\n[tool.gm.lanes.{name}]\n{text}\n")
    return Project.at(folder).config.lanes[name]


@pytest.mark.parametrize("text", ["11.6", "11.6.2", "cu116", "CUDA 11.6", "116"])
def test_spellings_of_cuda(text):
    assert Selector.parse(cuda=text) == Selector(cuda="11.6")


@pytest.mark.parametrize("text", ["86", "8.6", "sm_86", "SM86"])
def test_spellings_of_sm(text):
    assert Selector.parse(sm=text) == Selector(sm="sm_86")


@pytest.mark.parametrize(
    ("text", "claimed"),
    [
        ("cuda = 11.6\nsm = 86", [AMPERE]),
        ('cuda = "cu116"\nsm = 8.6', [AMPERE]),
        ("cuda = 11.7", []),
        ("torch = 2.10", [LAPTOP]),
        ("torch = 2.1", []),
        ('requirements = ["torchvision==0.14.1", "torch == 1.13.1+cu116"]', [AMPERE]),
        ('requirements = ["-r more.txt", "Torch[opt-einsum] (>=1, ===1.13.1+cu116)"]', [AMPERE]),
        ("requirements = \"torch==1.13.1; os_name == 'nt'\"", [AMPERE, LAPTOP]),
        ('requirements = "torch==1.13.1"\ndevice = "cpu"', []),
        ('device = "cuda:1"', [AMPERE]),
        ('python = "python3"', [AMPERE, LAPTOP]),
    ],
)
def test_what_a_lane_claims(tmp_path, text, claimed):
    assert list(filter(lane(tmp_path, text).claims, [AMPERE, LAPTOP])) == claimed


def test_values_are_read_as_they_were_meant(tmp_path):
    text = 'requirements = ["torch"]\npython-version = 3.10\nlauncher = "env \'A=b c\'"\nenv = { N = 1 }\ntimeout = 0.5'
    found = lane(tmp_path, text)
    assert (found.python_version, found.launcher) == ("3.10", ("env", "A=b c"))
    assert (found.env, found.timeout) == ({"N": "1"}, 0.5)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ('pyhton = "x"', "Did you mean 'python'"),
        ('python_version = "3.10"', "Did you mean 'python-version'"),
        ("torch = 1.13.1", "needs quotes"),
        ("cuda = cu116", "needs quotes"),
        ('cuda = "new"', r"lanes.one\] in pyproject.toml: 'new' is not a CUDA version"),
        ('device = "gpu"', "is not a device"),
        ('cuda = 11.6\ndevice = "cpu"', "claim an NVIDIA GPU"),
        ('python = "x"\nrequirements = ["torch"]', "not both"),
        ('python-version = "3.10"', "go with `requirements`"),
        ("jobs = 0", "jobs"),
        ('ssh = "-p 22 host"', "takes a destination"),
        ('ssh = "host:folder"', "takes a destination"),
        ('ssh = "host"\nslurm = {}', "do not go together"),
        ('send = "data"', "go with `ssh`"),
        ('ssh = "host"\nsend = "/data"', "takes globs"),
        ('launcher = "a \'b"', "cannot be split"),
    ],
)
def test_a_wrong_setting_is_explained(tmp_path, text, told):
    with pytest.raises(UsageError, match=told):
        lane(tmp_path, text)


def test_a_dotted_name_needs_quotes(tmp_path):
    with pytest.raises(UsageError, match='lanes."cuda11.6"'):
        lane(tmp_path, "cuda = 11.6", name="cuda11.6")


def test_finished_work_is_taken_over_with_a_higher_limit_and_not_with_other_sketches(tmp_path):
    order = Order(root="", request=Request(), selector=Selector(), shards=1, env={})
    configs = Config(), Config(max_git_mb=50), Config(sketch_above_kb=1)
    plain, roomier, sketched = (signature(Project(tmp_path, config), Lane(), order, tmp_path) for config in configs)
    assert plain == roomier != sketched
