"""The tutorial and the README run as they are written."""

import shutil
import sys
from pathlib import Path

import pytest
from sandbox import Sandbox
from tutorial import FIRST_STEPS, TUTORIAL, follow, is_shown, sections

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text(encoding="utf-8")
GM = (sys.executable, "-m", "gm")


@pytest.fixture(scope="module")
def _first_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    follow(FIRST_STEPS, folder, GM)
    return folder


@pytest.fixture
def demo(_first_steps, tmp_path):
    return Sandbox(shutil.copytree(_first_steps, tmp_path / "demo"))


@pytest.mark.slow
def test_the_first_steps_end_with_a_commit_that_passes_in_a_clone(demo):
    assert demo.is_clean()
    assert [result["status"] for result in demo.clone().gm_process("verify", "--json").results] == ["pass", "pass"]


@pytest.mark.slow
@pytest.mark.parametrize("job", ["Guard a model", "Check a port", "Check a kernel", "Guard a training script"])
def test_each_job_of_the_readme_needs_only_its_own_section(project, job):
    follow(sections(README, job), project.root, GM)


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.parametrize("title", ["A bf16 language model", "An ONNX export"])
def test_a_section_that_needs_another_package(demo, title):
    follow(sections(TUTORIAL, title), demo.root, GM)


@pytest.mark.slow
def test_the_first_failure_of_the_readme(project):
    shutil.copy(ROOT / "goldens/language.py", project.root / "goldens")
    for folder in ("goldens/language_model", ".dvc/store"):
        shutil.copytree(ROOT / folder, project.root / folder, dirs_exist_ok=True)
    project.commit("The shipped case")
    first_screen = README.partition("\n## ")[0]
    assert "\nFAIL " in first_screen
    follow(first_screen, project.root, GM)


@pytest.mark.parametrize(
    ("printed", "fits"),
    [
        ("\nFAIL 1.mlp: cpu-arm64-torch1.13.1\n  error -3e-05 at [12]\n1 failed\n", True),
        ("FAIL 2.mlp: cpu-x86_64-torch2.14.1\n  error 0.5 at [3]\n", False),
        ("FAIL 1.mlp: cpu-x86_64-torch2.14.1\n  drift 0.5 at [3]\n", False),
        ("a warning\nFAIL 1.mlp: cpu-x86_64-torch2.14.1\n  error 0.5 at [3]\n1 failed\n", False),
    ],
)
def test_only_machines_and_measured_numbers_may_differ_from_the_page(printed, fits):
    assert is_shown(f"{printed}more\n", "FAIL 1.mlp: cpu-x86_64-torch2.14.1\n  error 0.5 at [3]\n...\n") == fits
