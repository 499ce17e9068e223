"""torch's own kernels that have formulas, and the regions that its compiler makes."""

import contextlib
import functools

import pytest
import torch
from deep_cases import verdict
from own_kernels import trained
from torch import nn
from torch.nn import functional as F

import gm

pytestmark = pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="torch cannot wrap its kernels")
GPU = pytest.mark.gpu
ATTENTION = [
    ("FLASH_ATTENTION", "_scaled_dot_product_flash_attention_for_cpu_backward", "CPU"),
    pytest.param("FLASH_ATTENTION", "_scaled_dot_product_flash_attention_backward", "CUDA", marks=GPU),
    pytest.param("EFFICIENT_ATTENTION", "_scaled_dot_product_efficient_attention_backward", "CUDA", marks=GPU),
    pytest.param("CUDNN_ATTENTION", "_scaled_dot_product_cudnn_attention_backward", "CUDA", marks=GPU),
]


@contextlib.contextmanager
def wrong(operator, key, change):
    """In every dtype, so that the kernel in float64 is no judge of it."""
    kernel = torch.library.get_kernel(f"aten::{operator}", key)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(operator, lambda *a, **k: change(kernel.call_boxed(*a, **k)), key, with_keyset=True)
        yield


class Attention(nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.backend, self.qkv = backend, nn.Linear(128, 384)

    def forward(self, x):
        parts = (each.unflatten(-1, (2, 64)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, self.backend)):
            return F.scaled_dot_product_attention(*parts, is_causal=True)


@pytest.mark.filterwarnings("ignore:.*verriding a previously registered")
@pytest.mark.parametrize(("backend", "operator", "key"), ATTENTION)
def test_the_backward_kernel_of_attention(changed, backend, operator, key):
    def build(_):
        return nn.Sequential(gm.seeded(Attention(backend))).bfloat16(), gm.randn(2, 64, 128).bfloat16()

    case = changed(build, backward=True, devices=(key.lower(),))
    assert case.result(False, "--deep")["status"] == "pass"
    with wrong(operator, key, lambda found: (found[0] * (1.02 if found[0].element_size() == 2 else 1), *found[1:])):
        result = case.result()
    assert (*verdict(result), result["operator"], result["phase"]) == (
        "fail",
        "backend",
        "0",
        f"aten.{operator}",
        "backward",
    )


def _int4(x):
    codes = (gm.rand(32, 128) * 16).int()
    packed, scales = torch._convert_weight_to_int4pack_for_cpu(codes, 2), (gm.rand(4, 32, 2) / 8).bfloat16()
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, 32, scales), x.bfloat16()


def _int8(x):
    codes, scales = (gm.randn(32, 128) * 30).to(torch.int8), (gm.rand(32) / 30).bfloat16()
    return lambda x: torch._weight_int8pack_mm(x, codes, scales), x.bfloat16()


def _integers(x):
    codes = (gm.randn(128, 32) * 30).to(torch.int8)
    return lambda x: torch._int_mm((x * 30).to(torch.int8), codes) / 900, x


def _attention(x):
    return lambda x: F.scaled_dot_product_attention(x, x, x), x.view(1, 2, 32, 64)


@pytest.mark.filterwarnings("ignore:.*verriding a previously registered")
@pytest.mark.parametrize(
    ("operator", "build"),
    [
        ("_weight_int4pack_mm_for_cpu", _int4),
        ("_weight_int8pack_mm", _int8),
        ("_int_mm", _integers),
        ("_scaled_dot_product_flash_attention_for_cpu", _attention),
    ],
)
def test_a_product_that_is_wrong_from_the_start(at_first, operator, build):
    def grown(result):
        return (grown(result[0]), *result[1:]) if isinstance(result, tuple) else (result * 1.01).to(result.dtype)

    with wrong(operator, "CPU", grown):
        result = at_first(lambda _: build(gm.randn(32, 128)))
    assert (result["status"], result["cause"], result["operator"]) == ("refused", "backend", f"aten.{operator}")
    assert at_first(lambda _: build(gm.randn(32, 128)))["status"] == "written"


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.backward_gain = backward
        return (x.float() * forward).to(x.dtype)

    @staticmethod
    def backward(ctx, upstream):
        return (upstream.float() * ctx.backward_gain).to(upstream.dtype), None, None


def backend_with(fault):
    """Wrong only at 16 bits, so that a float32 copy does not show it."""

    def backend(graph, _):
        def run(*arguments):
            found = graph(*arguments)
            gains = (1.01 if fault == "forward" else 1, 1.01 if fault == "backward" else 1)
            return [_Scaled.apply(x, *gains) if x.dtype == torch.bfloat16 else x for x in found]

        return run

    return backend


class Inside(nn.Module):
    """Nothing but a pass shows that it compiles something."""

    def __init__(self, backend):
        super().__init__()
        self.backend, self.first, self.last = backend, nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.last(torch.compile(_gated, backend=self.backend)(self.first(x), x))


def _gated(gate, x):
    return F.silu(gate) * x


@pytest.mark.slow
@pytest.mark.parametrize("run", [lambda *parts: parts, trained])
def test_each_region_is_judged_in_both_directions(changed, at_first, run):
    @functools.cache
    def backend(fault):
        return backend_with(fault)

    def build(fault):
        return run(gm.seeded(Inside(backend(fault))).bfloat16(), gm.randn(128, 64).bfloat16())

    case = changed(build, backward=run is not trained)
    assert case.result(False, "--deep")["status"] == "pass"
    for fault in ("forward", "backward"):
        result = case.result(fault)
        assert (*verdict(result), result["phase"]) == ("fail", "backend", "torch.compile", fault)
        assert "_gated" in result["diagnosis"]["summary"]


@pytest.mark.slow
def test_a_region_that_is_wrong_from_the_start(at_first):
    backend = backend_with("backward")
    result = at_first(lambda _: (gm.seeded(Inside(backend)).bfloat16(), gm.randn(128, 64).bfloat16()), backward=True)
    assert verdict(result) == ("refused", "backend", "torch.compile")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inductors_regions_pass(changed, dtype):
    case = changed(lambda _: (gm.seeded(Inside("inductor")).to(dtype), gm.randn(128, 64).to(dtype)), backward=True)
    result = case.result(False, "--deep")
    assert (result["status"], result["sees"] < 0.005) == ("pass", True)
