"""The outputs of a pipeline, against those that DVC itself has made."""

import pytest

from gm.errors import StoreError
from gm.store.dvc_outputs import outputs_of

PLAN = """
vars:
- places: {second: b}
stages:
  named: {wdir: "${places.first}", cmd: echo 1 > no, outs: [no]}
  listed:
    foreach: ${names}
    do: {wdir: "${item}", cmd: echo 2 > listed, outs: [listed]}
  keyed:
    foreach: {a: {name: x}}
    do: {wdir: "${key}/../${places.second}", cmd: "echo 3 > ${item.name}", outs: ["${item.name}"]}
  crossed:
    matrix: {folder: [a, b], size: [1]}
    wdir: ${item.folder}
    cmd: echo 4 > crossed
    outs: [crossed]
"""


@pytest.mark.extras
def test_each_stage_has_the_folder_that_its_variables_give(project):
    project.write("a/keep", ""), project.write("b/keep", "")
    project.write("params.yaml", "places: {first: a}\nnames: [a, b]")
    project.write("dvc.yaml", PLAN)
    project.dvc("repro")
    names = {output.name.as_posix() for output in outputs_of(project.root / "dvc.lock")}
    assert names == {"a/no", "a/listed", "b/listed", "b/x", "a/crossed", "b/crossed"}
    assert all((project.root / name).is_file() for name in names)
    project.write("params.yaml", "names: []")
    with pytest.raises(StoreError, match="first"):
        outputs_of(project.root / "dvc.lock")


@pytest.mark.parametrize(
    "plan",
    [
        "vars: [places.toml]\nstages:\n  one: {wdir: '${data.place}${data.number}', cmd: x}",
        "stages:\n  other: &usual {wdir: a1, cmd: x}\n  one: {<<: *usual, cmd: y}",
    ],
    ids=["toml", "merge key"],
)
def test_a_folder_from_a_toml_file_or_from_another_stage(tmp_path, plan):
    (tmp_path / "places.toml").write_text('[data]\nplace = "a"\nnumber = 1')
    (tmp_path / "dvc.yaml").write_text(plan)
    (tmp_path / "dvc.lock").write_text("stages:\n  one:\n    outs: [{path: no}]")
    assert [output.name.as_posix() for output in outputs_of(tmp_path / "dvc.lock")] == ["a1/no"]
