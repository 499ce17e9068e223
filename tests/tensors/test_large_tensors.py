"""Large tensors are worked on in blocks and kept in files, with the same results as small ones."""

import gc
import os
import weakref

import pytest
import safetensors.torch
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gm
from gm.compare import kernel, magnitudes
from gm.compare.bounds import Calibration
from gm.compare.comparators.base import Sample
from gm.compare.comparators.elementwise import Elementwise
from gm.judge import errors
from gm.run.options import Options
from gm.run.runner import Runner
from gm.store.layout import _CODES, body_of, header_of
from gm.tensors import blocks, spill
from gm.tensors.tree import tensors_in

CASE = """
@gm.case
def wide():
    model = gm.seeded(nn.Linear(2, 100))
    return (lambda x: model(x * {gain})), gm.randn(200, 2)
"""


@pytest.fixture
def all_are_large(monkeypatch):
    for module, name in ((blocks, "BLOCK"), (magnitudes, "BLOCK"), (kernel, "_EXACT_PIECE"), (errors, "_PIECE")):
        monkeypatch.setattr(module, name, 4_000)
    monkeypatch.setattr(spill, "_LARGE", 40_000)


def memory_of(tensor):
    return tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()


def is_in_a_file(tensor):
    starts = ((torch.frombuffer(file, dtype=torch.uint8).data_ptr(), len(file)) for file in spill._files.values())
    return any(0 <= tensor.data_ptr() - start < size for start, size in starts)


def test_a_candidate_has_the_same_bytes_in_blocks_and_files(project, request):
    def candidate():
        project.gm("verify").expect(1)
        return project.pending()[0].read_bytes()

    project.cases(CASE.format(gain=1))
    whole = candidate()
    request.getfixturevalue("all_are_large")
    assert candidate() == whole


@pytest.mark.usefixtures("all_are_large")
def test_a_failure_keeps_no_large_tensor_in_memory(project, monkeypatch):
    in_memory, in_files = [], []
    add = spill._File.add
    monkeypatch.setattr(spill, "_SMALL", 40_000)
    monkeypatch.setattr(spill, "_charge", in_memory.append)
    monkeypatch.setattr(spill._File, "add", lambda self, parts, size: in_files.append(size) or add(self, parts, size))
    project.cases(CASE.format(gain=1))
    project.record()
    project.cases(CASE.format(gain=1.01))
    assert project.gm("verify", "--json").expect(1).result["cause"] == "model"
    assert len(in_files) > 20
    assert not in_memory


@pytest.mark.usefixtures("all_are_large")
def test_measuring_and_comparing_make_no_large_temporary():
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            given = {memory_of(each) for each in tensors_in(args)}
            sizes.extend(each.numel() for each in tensors_in(result) if memory_of(each) not in given)
            return result

    x, sizes, comparator = gm.randn(200, 100, seed=0), [], Elementwise()
    now, before, exact = {"": x * 1.01}, {"": x}, x.double() * 1.001
    with Sizes():
        for options in ({}, {"local": True}, {"measured": False}):
            limit = comparator.measure(before, [Sample("probe", False, {"": exact})], Calibration("fp32", **options))
            comparator.agrees(now, before, limit)
            comparator.differences("", now, before, limit)
        comparator.is_finite(before)
        errors.error_of(x, exact)
        errors.error_at_most(x, exact)
    assert max(sizes) <= 2 * 4_096  # the sample behind the median error


@pytest.mark.usefixtures("all_are_large")
@pytest.mark.parametrize("change", [torch.clone, torch.sign, torch.relu, lambda x: 1 + x.double() * 1e-12])
def test_the_median_is_exact(change):
    x = change(gm.randn(30_001, seed=0))
    assert magnitudes.Magnitudes(x).small_scale() == float(x[x != 0].abs().median())


@pytest.mark.usefixtures("all_are_large")
def test_a_copy_in_a_file_is_an_ordinary_tensor():
    x = gm.randn(300, 100, seed=0).t()
    copy = blocks.kept(x, torch.float64)
    assert is_in_a_file(copy)
    copy += 1
    spill.page_out()
    assert torch.equal(copy, x.double() + 1)


@pytest.mark.usefixtures("all_are_large")
def test_without_a_disk_a_copy_stays_in_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(spill, "_folder", lambda: str(tmp_path / "absent"))
    copy = blocks.kept(x := gm.randn(300, 100, seed=0))
    assert torch.equal(copy, x)
    assert not is_in_a_file(copy)


@pytest.mark.usefixtures("all_are_large")
def test_a_forked_process_adds_nothing_to_its_parents_file(monkeypatch):
    first = blocks.kept(x := gm.randn(300, 100, seed=0))
    files = len(spill._files)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    second = blocks.kept(x)
    assert len(spill._files) == files + 1
    assert torch.equal(first, second)


def test_a_pass_frees_the_models_own_output_at_once():
    made = []
    runner = Runner(lambda: made.append(weakref.ref(y := torch.ones(3))) or y, (), Options.parse(), torch.device("cpu"))
    gc.disable()
    try:
        runner.again()
        assert made[0]() is None
    finally:
        gc.enable()


def test_a_file_has_the_bytes_that_safetensors_writes():
    dtypes = [getattr(torch, name) for name in _CODES if hasattr(torch, name)]
    names = ("b", "a.é", 'a"\\\n\x01\x7f\u2028', "B")
    shapes = dict(zip(names, ([3, 2], [], [0, 2], [5]), strict=True))
    tensors = {f"{name}{at}": torch.ones(shapes[name]).to(dtype) for at, dtype in enumerate(dtypes) for name in names}
    metadata = {"gm": '{"é":"\\n"}'}
    assert b"".join([header_of(tensors, metadata), *body_of(tensors)]) == safetensors.torch.save(tensors, metadata)
