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
from gm.judge import operator_limits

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


def convolutions(_):
    layers = nn.Conv2d(4, 16, 5), nn.ReLU(), nn.Conv2d(16, 16, 5), nn.SiLU(), nn.Conv2d(16, 4, 1)
    return gm.seeded(nn.Sequential(*layers)), gm.rand(8, 4, 24, 24)


def with_filter(change):
    def changed(found):
        return (
            found[0],
            change(found[1]) if found[1].shape[-1] == 5 and found[1].dtype == torch.float32 else found[1],
            found[2],
        )

    return wrong("convolution_backward", "CPU", changed)


def noisy(share):
    return lambda x: x + share * x.square().mean().sqrt() * torch.arange(x.numel()).view(x.shape).square().sin()


@pytest.mark.filterwarnings("ignore:.*verriding a previously registered")
@pytest.mark.parametrize("is_run", [False, True])
def test_a_filters_gradient_may_be_as_rough_as_cudnns_and_no_more(changed, monkeypatch, is_run):
    case = changed(lambda _: trained(*convolutions(_)) if is_run else convolutions(_), backward=not is_run)
    with with_filter(noisy(5e-4)):
        assert case.result()["operator"] == "aten.convolution_backward"
        monkeypatch.setattr(operator_limits, "_WITH_CUDNN", ("cpu",))
        assert case.result()["status"] == "pass"
    for change in (noisy(0.05), lambda x: x * 1.0005):
        with with_filter(change):
            assert case.result()["operator"] == "aten.convolution_backward"


@GPU
@pytest.mark.parametrize("is_run", [False, True])
def test_cudnns_filter_gradients_pass_against_a_cpus(changed, is_run):
    def build(_):
        model, x = (
            gm.seeded(nn.Sequential(nn.Conv2d(256, 256, 5), nn.ReLU(), nn.Conv2d(256, 4, 1))),
            gm.randn(8, 256, 28, 28),
        )
        return trained(model, x) if is_run else (model, x)

    case = changed(build, "--device", "cpu", backward=not is_run, compare=None if is_run else {"*": gm.Sketch()})
    assert case.result(False)["status"] == "pass"
    case.use(False).record()
    assert case.result(False, "--deep")["status"] == "pass"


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


@pytest.mark.slow
def test_compiled_code_may_tip_other_gates_than_eager_code(changed):
    def wider(graph, _):
        def run(*arguments):
            return [each.to(arguments[0].dtype) for each in graph(*(each.float() for each in arguments))]

        return run

    def build(is_compiled):
        model = gm.seeded(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)))
        return torch.compile(
            model.bfloat16(), backend=wider, dynamic=False
        ) if is_compiled else model.bfloat16(), gm.randn(512, 64).bfloat16()

    case = changed(build, backward=True)
    assert case.result(True, "--no-deep")["status"] == "fail"
    result = case.result()
    assert result["status"] == "pass"
