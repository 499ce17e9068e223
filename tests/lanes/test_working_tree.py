"""Which files an ssh lane is sent."""

import ast
import shutil
import sys
from pathlib import Path

import pytest
from sandbox import Sandbox

from gm.config import Project
from gm.errors import GmError
from gm.lanes import portable
from gm.lanes.ssh.working_tree import WorkingTree


def tree_of(root, *globs):
    code = root / "goldens/.lanes/code"
    code.mkdir(parents=True, exist_ok=True)
    return WorkingTree.of(Project.at(root), globs, code)


def test_git_s_files_and_dvc_s_data_are_sent_and_no_secret(recorded):
    recorded.write(".gitignore", ".env\ndata\nweights.pt\nmade\nlocal")
    names = ".env .dvc/config.local new.py data/a/b weights.pt made local/x venv/pyvenv.cfg venv/lib/x"
    for name in names.split():
        recorded.write(name, name)
    recorded.write("data.dvc", "outs:\n- path: data")
    recorded.write("absent.dvc", "outs:\n- path: absent")
    recorded.write("stages/dvc.yaml", "stages:\n  make:\n    wdir: ..")
    recorded.write("stages/dvc.lock", "stages:\n  make:\n    outs:\n    - path: made")
    sent = tree_of(recorded.root).sources.keys()
    assert sent & set(names.split()) == {"new.py", "data/a/b", "made"} and "goldens/net/baseline.safetensors" in sent
    assert not any(name.startswith(".dvc/") for name in sent)
    chosen = tree_of(recorded.root, "*.pt", "local", "!./data/**/b").sources.keys()
    assert (chosen - sent, sent - chosen) == ({"weights.pt", "local/x"}, {"data/a/b"})
    with pytest.raises(GmError, match="nothing in .* matches"):
        tree_of(recorded.root, "wieghts.pt")


def test_links_stay_links_unless_dvc_made_them(project):
    cached = project.write("../cache/object", "bytes")
    project.write("input.dvc", "outs:\n- path: input")
    for name, target in {"input": cached, "outward": cached, "inward": project.root / "input.dvc"}.items():
        (project.root / name).symlink_to(target)
    sources = tree_of(project.root).sources
    assert [sources[name].link for name in ("input", "outward", "inward")] == [None, str(cached), "input.dvc"]


def test_a_project_in_a_subfolder_brings_its_repository_and_submodules(project):
    library = project.clone("library")
    library.write("lib.py", ""), library.write(".gitignore", "junk"), library.commit("Add")
    project.git("-c", "protocol.file.allow=always", "submodule", "add", "--quiet", library.root, "vendor")
    project.write("vendor/junk", "")
    Sandbox(project.root / "models").net()
    tree = tree_of(project.root / "models")
    assert tree.root == "models" and {"vendor/lib.py", "models/goldens/net.py"} <= tree.sources.keys()
    assert not {"vendor/junk", "vendor/.git"} & tree.sources.keys()


def test_without_git_all_but_environments_is_sent(project):
    shutil.rmtree(project.root / ".git")
    for name in ("a/b.txt", "a/__pycache__/b.pyc", "env/pyvenv.cfg", "goldens/.pending/x"):
        project.write(name, "")
    assert set(tree_of(project.root).sources) - {".dvcignore", ".gitattributes"} == {"a/b.txt", "goldens/.gitignore"}


@pytest.mark.parametrize("arguments", [("verify", "--lane", "far"), ("regenerate", "--jobs", 1)])
def test_a_failure_of_git_is_not_taken_for_an_empty_tree(recorded, arguments):
    recorded.write("pyproject.toml", '[tool.gm.lanes.far]\nssh = "ssh://127.0.0.1:1"')
    recorded.write(".git/index", "damaged")
    assert "index" in recorded.gm(*arguments).expect(2).err


@pytest.mark.parametrize("path", sorted(Path(portable.__file__).parent.glob("*.py")), ids=lambda path: path.name)
def test_the_far_side_needs_no_new_syntax_and_no_package(path):
    nodes = list(ast.walk(ast.parse(path.read_text(), feature_version=(3, 6))))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    outside = {name.partition(".")[0] for name in imported if not name.startswith(portable.__name__)}
    assert outside <= sys.stdlib_module_names - {"__future__", "dataclasses"}
