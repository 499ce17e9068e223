"""Devices that have no float64, stood in for by tensors that behave as theirs do."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map

import gm
from gm.compare.kernel import find_worst
from gm.judge.errors import error_at_most, error_of
from gm.run.float64 import Float64
from gm.run.options import Options
from gm.run.runner import Runner
from gm.run.state import GlobalRandom
from gm.tensors import kinds
from gm.tensors.blocks import kept
from gm.tensors.fingerprint import fingerprints

CPU, MPS, XPU = map(torch.device, ("cpu", "mps", "xpu"))


class Narrow(torch.Tensor):
    """It claims the meta device. It refuses float64, even in the call that leaves the device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        return cls._make_wrapper_subclass(cls, values.shape, strides=values.stride(), dtype=values.dtype, device="meta")

    def __init__(self, values):
        self.held = values

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        leaves = kwargs.pop("device", None) == CPU
        result = func(*tree_map(lambda x: x.held if isinstance(x, Narrow) else x, args), **kwargs)
        if isinstance(result, torch.Tensor) and result.dtype in (torch.float64, torch.complex128):
            raise TypeError("This device has no float64.")
        return result if leaves else tree_map(lambda x: Narrow(x) if isinstance(x, torch.Tensor) else x, result)


@pytest.fixture
def x(monkeypatch):
    monkeypatch.setattr(kinds, "_WITHOUT_FLOAT64", ("meta",))
    return gm.randn(5, 300, seed=0)


def test_the_stand_in_refuses_what_mps_gets_wrong(x):
    with pytest.raises(TypeError, match="no float64"):
        Narrow(x).to("cpu", torch.float64)


def test_a_tensor_leaves_such_a_device_before_it_is_widened(x):
    assert torch.equal(kinds.widened(Narrow(x)), x.double())
    assert torch.equal(kept(Narrow(x), torch.float64), x.double())
    assert torch.equal(fingerprints({"x": Narrow(x)}), fingerprints({"x": x}))
    assert find_worst(Narrow(x * 2), Narrow(x), None) == find_worst(x * 2, x, None)
    assert torch.equal(error_of(Narrow(x), x.double() * 1.01), error_of(x, x.double() * 1.01))
    assert error_at_most(Narrow(x), x.double() * 1.01) == error_at_most(x, x.double() * 1.01)


@pytest.mark.parametrize(("has_fp64", "expected"), [(True, XPU), (False, CPU)])
def test_an_intel_gpu_is_asked(monkeypatch, has_fp64, expected):
    xpu = SimpleNamespace(get_device_properties=lambda _: SimpleNamespace(has_fp64=has_fp64))
    monkeypatch.setattr(torch, "xpu", xpu, raising=False)
    assert kinds.float64_device(XPU) == expected


def test_the_float64_pass_of_a_model_on_mps_is_made_on_the_cpu():
    runner = Runner(torch.nn.Linear(2, 2), torch.ones(2), Options.parse(), CPU)
    assert Float64(runner, MPS).run().way.device == CPU


def test_the_generator_of_mps_is_rewound_without_naming_the_device(monkeypatch):
    states = [torch.tensor([1])]
    mps = SimpleNamespace(get_rng_state=lambda: states[-1], set_rng_state=lambda state: states.append(state))
    monkeypatch.setattr(torch, "mps", mps, raising=False)
    generators = GlobalRandom(MPS)
    states.append(torch.tensor([2]))
    assert generators.impurity().names == ["torch's mps"]
    generators.restore()
    assert generators.impurity() is None


def test_a_torch_without_a_module_for_mps_still_rewinds_the_others(monkeypatch):
    monkeypatch.delattr(torch, "mps", raising=False)
    generators, first = GlobalRandom(MPS), torch.rand(1)
    generators.restore()
    assert torch.rand(1) == first
