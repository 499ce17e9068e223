"""A case that no longer asks for a check which this machine would have made."""

import msgspec
import pytest
import torch

from gm.cases.discover import discover
from gm.config import Project
from gm.store.store import Store
from gm.workflows.check.verdict import Subject
from gm.workflows.orphans import narrowed

pytestmark = pytest.mark.slow
BOTH = 'precisions=("fp32", "bf16")'


def rewrite_baseline(project, **changes):
    store = Store(Project.at(project.root))
    baseline = Subject.of(store, "net").baseline
    meta = msgspec.structs.replace(baseline.meta, **changes)
    store.write(msgspec.structs.replace(baseline, meta=meta), store.read_bytes(baseline))


def dropped(project, *arguments):
    done = project.gm("verify", "--json", *arguments)
    found = [result["precision"] for result in done.results if result["unchecked"]]
    done.expect(1 if found else 0)
    return found


def follow_the_advice(project):
    command = project.gm("verify").expect(1).out.rpartition("on purpose: gm ")[2].splitlines()[0].split()
    project.gm(*command, "--yes").expect(0)
    assert "Nothing to prune" in project.gm(*command).out


@pytest.mark.parametrize("has_scope", [True, False], ids=["pointer with a scope", "pointer without"])
@pytest.mark.parametrize(
    ("before", "after", "lost"),
    [
        (BOTH, "", ["bf16"]),
        (BOTH, f'{BOTH}, devices="cuda"', ["fp32", "bf16"]),
        ("", 'devices="cuda"', ["fp32"]),
        ("", 'precisions="tf32"', ["fp32"]),
    ],
)
@pytest.mark.extras
def test_it_fails_until_it_is_pruned(project, before, after, lost, has_scope):
    project.net(options=before)
    project.record()
    if not has_scope:
        rewrite_baseline(project, scope=None)
    assert dropped(project) == []
    project.net(options=after)
    assert set(lost[-1:]) <= set(dropped(project)) <= set(lost)
    assert not has_scope or dropped(project) == lost
    assert project.gm("verify", "--no-strict").code != 1
    project.net("other")
    project.record("other")
    follow_the_advice(project)
    assert dropped(project) == []
    assert (project.root / "goldens/net/baseline.safetensors.dvc").exists()


def test_fp32_counts_only_where_it_was_declared(project):
    project.net(options=BOTH)
    project.net("short", options='precisions="bf16"')
    project.record()
    assert dropped(project) == []
    project.net(options='precisions="bf16"')
    project.record()
    assert dropped(project) == dropped(project, "--jobs", 1) == ["fp32"]
    assert dropped(project, "--precision", "bf16") == dropped(project, "--shard", "2/2") == []
    project.gm("verify", "net").expect(0)


@pytest.mark.parametrize("has_scope", [True, False])
def test_a_precision_that_only_the_baseline_has_limits_for(project, has_scope):
    project.net(options='precisions=("fp32", "tf32", "bf16")')
    project.record("--precision", "fp32")
    if not has_scope:
        rewrite_baseline(project, scope=None)
    project.net()
    assert dropped(project) == dropped(project, "--precision", "bf16") == ["bf16"]  # a CPU has no tf32
    follow_the_advice(project)
    assert dropped(project) == []


def test_what_a_case_gains_is_held_to_as_well(recorded):
    recorded.net(options=BOTH)
    recorded.record("--precision", "fp32")
    recorded.net()
    assert dropped(recorded) == ["bf16"]


def test_a_new_revision_takes_the_case_as_it_is(project):
    project.net(options=BOTH)
    project.record()
    project.net(activation="GELU()")
    project.record(decision=("-m", "GELU"))
    assert dropped(project) == []


@pytest.mark.parametrize(("before", "lost"), [("", ["fp32"]), ('devices="cpu"', [])])
def test_a_gpu_loses_its_fallback_only_if_it_had_one(project, monkeypatch, before, lost):
    project.net(options=before)
    project.record()
    project.net(options='devices="cpu"')
    assert dropped(project) == []
    store = Store(Project.at(project.root))
    subject, case = Subject.of(store, "net"), discover(store.project).cases["net"]
    gpu = msgspec.structs.replace(subject.baseline.key, backend="cuda", arch="sm_90")
    monkeypatch.setattr(narrowed, "detect_key", lambda *_: gpu)
    assert [result.precision for result in narrowed.dropped_checks(subject, case, torch.device("cpu"), ())] == lost


def test_a_case_that_was_always_for_a_gpu_stays_skipped(recorded):
    recorded.net("other")
    recorded.record()
    recorded.net(options='devices="cuda"')
    store = Store(Project.at(recorded.root))
    gpu = msgspec.structs.replace(store.entries("net")[0].key, backend="cuda", arch="sm_90")
    for scope in (None, discover(store.project).cases["net"].scope):
        rewrite_baseline(recorded, key=gpu, scope=scope)
        assert dropped(recorded) == []
