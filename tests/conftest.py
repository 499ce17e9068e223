import functools
import gc
import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest
from forks import launch
from sandbox import Sandbox

# xdist's controller loads this file before any worker starts, so torch is imported only where it is used.
collect_ignore = ["formats"]
MEMORY = Path("/dev/shm")
ROOM_NEEDED = 8e9  # bytes: twice a lane with the oldest torch, which is the largest thing that a test makes


def has_room_in_memory():
    if sys.platform != "linux" or not os.access(MEMORY, os.W_OK) or os.statvfs(MEMORY).f_flag & os.ST_NOEXEC:
        return False
    return shutil.disk_usage(MEMORY).free > ROOM_NEEDED


def pytest_configure(config):
    if "TMPDIR" not in os.environ and has_room_in_memory():  # tests make and remove thousands of small repositories
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(MEMORY))
    if hasattr(config, "workerinput"):  # xdist workers would fight over the cores
        gc.disable()  # until all is imported
        import torch

        torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that torch has made
    gc.set_threshold(launch.OBJECTS_PER_COLLECTION)
    gc.enable()


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def _isolated_tools(tmp_path_factory):
    """Keep git and DVC away from the user's own settings, and off the network."""
    import torch

    home = tmp_path_factory.mktemp("tools")
    identity = {
        f"GIT_{role}_{part}": value
        for role in ("AUTHOR", "COMMITTER")
        for part, value in (("NAME", "gm tests"), ("EMAIL", "tests@example.invalid"))
    }
    settings = {
        "DVC_NO_ANALYTICS": "1",
        "DVC_SITE_CACHE_DIR": str(home / "site"),
        "DVC_GLOBAL_CONFIG_DIR": str(home / "global"),
        "DVC_SYSTEM_CONFIG_DIR": str(home / "system"),
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_EC2_METADATA_DISABLED": "true",
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
        "PYTHONDONTWRITEBYTECODE": "1",  # bytecode misses an edit that keeps a file's size within the same second
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (identity | settings).items():
            patch.setenv(name, value)
        patch.delenv("GM_PENDING_DIR", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _fork_servers(_isolated_tools):
    with launch.serving():
        yield


@pytest.fixture(autouse=True)
def _fresh_processes(request, monkeypatch):
    if any(map(request.node.get_closest_marker, ("fresh_processes", "gpu"))):
        monkeypatch.delenv(launch.SERVERS)


@pytest.fixture(autouse=True)
def _default_device(request, monkeypatch):
    """Only tests that are marked for it use the GPU, so the others mean the same on every machine."""
    monkeypatch.setenv("GM_DEVICE", "cuda" if request.node.get_closest_marker("gpu") else "cpu")
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="session")
def _template(tmp_path_factory, _fork_servers):
    box = Sandbox(tmp_path_factory.mktemp("template"))
    box.git("init")
    box.git("symbolic-ref", "HEAD", "refs/heads/main")  # git 2.25 has no --initial-branch
    for sample in box.root.glob(".git/hooks/*.sample"):  # half of the files that each test would copy
        sample.unlink()
    if importlib.util.find_spec("dvc"):
        box.gm("init").expect(0)
        (box.root / "goldens/example.py").unlink()
    else:  # a GPU machine need not have DVC, and gets the set-up from git as this repository does
        for name in (".dvc/config", ".dvc/.gitignore", "goldens/.gitignore"):
            box.write(name, (Path(__file__).parent.parent / name).read_text())
    box.commit("Set up gm")
    return box.root


@pytest.fixture
def project(_template, tmp_path):
    """A git repository after `gm init`, with no cases."""
    return Sandbox(shutil.copytree(_template, tmp_path / "project"))


@pytest.fixture
def changed(project, monkeypatch):
    """Records a case that a function builds, and checks it with or without its change."""
    from deep_cases import Changed

    return functools.partial(Changed, project, monkeypatch)


@pytest.fixture(scope="session")
def _recorded_template(_template, tmp_path_factory):
    @functools.cache
    def template(device, threads):
        """One for each value of the two settings that tests vary and a pointer holds."""
        box = Sandbox(shutil.copytree(_template, tmp_path_factory.mktemp("recorded") / "project"))
        box.net()
        box.record()
        box.commit("Record net")
        return box.root

    return template


@pytest.fixture
def recorded(project, _recorded_template):
    """The same with one small case, `net`, recorded and committed."""
    import torch

    shutil.rmtree(project.root)
    shutil.copytree(_recorded_template(os.environ["GM_DEVICE"], torch.get_num_threads()), project.root)
    return project
