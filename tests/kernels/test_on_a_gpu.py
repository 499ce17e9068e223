"""Triton, compiled extensions and CUDA graphs."""

import pytest
import torch
from deep_cases import verdict
from own_kernels import Layer, around
from torch import nn

import gm


def normed(x):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def as_function(gain):
    from triton_kernels import norm

    return gm.reference(norm(gain), normed)


def as_launch(gain):
    from triton_kernels import scale_rows

    gm.reference(scale_rows, lambda x, out, width, gain, BLOCK: out.copy_(normed(x)))

    def kernel(x):
        scale_rows[(len(x),)](x, out := torch.empty_like(x), x.shape[1], gain, BLOCK=64, num_warps=2)
        return out

    return kernel


def as_tuned(gain):
    import triton
    from triton_kernels import scale_rows

    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 128)], key=["width"])(scale_rows)
    gm.reference(tuned, lambda x, out, width, gain: out.copy_(normed(x)))

    def kernel(x):
        tuned[(len(x),)](x, out := torch.empty_like(x), x.shape[1], gain)
        return out

    return kernel


def build_with(way):
    def build(gain):
        kernel = way(gain or 1.0)
        return around(Layer(lambda x, *_: kernel(x)))

    return build


@pytest.mark.parametrize("way", [as_function, as_launch, as_tuned])
def test_a_model_that_needs_triton_is_recorded_on_a_cpu(changed, way):
    pytest.importorskip("triton")
    case = changed(build_with(way))
    result = case.result(False)
    assert (result["status"], len(result["stood_in"])) == ("pass", 1)


@pytest.mark.gpu
@pytest.mark.parametrize("way", [as_function, as_launch, as_tuned])
def test_that_baseline_checks_the_kernel(changed, way):
    case = changed(build_with(way), "--device", "cpu")
    result = case.result(False)
    assert (result["status"], result["match"], result["stood_in"]) == ("pass", "fallback", [])
    assert verdict(case.result(1.01)) == ("fail", "backend", "norm")
    case.use(False).record()
    assert case.result(False)["sees"] <= 1e-3
    assert verdict(case.result(1.001)) == ("fail", "backend", "norm")


@pytest.mark.slow
@pytest.mark.extras
def test_a_compiled_extension(changed, tmp_path):
    extensions = pytest.importorskip("torch.utils.cpp_extension")
    if not extensions.is_ninja_available():
        pytest.skip("needs ninja")
    source = """
    #include <ATen/core/Tensor.h>
    #include <torch/csrc/utils/pybind.h>

    void halves(at::Tensor x, at::Tensor out, double gain) {
        for (int64_t at = 0; at < x.numel(); at++) out.data_ptr<float>()[at] = x.data_ptr<float>()[at] * gain / 2;
    }
    """
    lean = {"no_implicit_headers": True, "with_pytorch_error_handling": False}  # all of torch's take twice as long
    built = extensions.load_inline("halves", source, functions="halves", build_directory=str(tmp_path), **lean)

    def formula(x, out, gain):
        out.copy_(x / 2)

    halves = gm.reference(built.halves, formula)

    def build(gain):
        def kernel(x, *_):
            halves(x, out := torch.empty_like(x), gain or 1.0)
            return out

        return around(Layer(kernel), torch.float32)

    case = changed(build)
    assert case.result(False, "--deep")["status"] == "pass"
    result = case.result(1.001)
    assert (*verdict(result), result["operator"]) == ("fail", "backend", "norm", "halves")


class Graphed(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.graph = body, None

    def forward(self, x):
        if self.graph is None:
            self.given = torch.ones_like(x)
            self.body(self.given)
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.result = self.body(self.given)
        self.given.copy_(x)
        self.graph.replay()
        return self.result.clone()


@pytest.mark.gpu
@pytest.mark.parametrize("has_kernel", [False, True])
def test_a_cuda_graph_is_followed(changed, has_kernel):
    def build(gain):
        kernel = as_function(gain or 1.0) if has_kernel else lambda x: normed(x) * (gain or 1.0)
        model, x = around(Layer(lambda x, *_: kernel(x)))
        return Graphed(model), x

    case = changed(build, devices=("cuda",))
    result = case.result(False, "--deep")
    assert (result["status"], result["sees"] < 0.01, "reference" in result["checks"]) == ("pass", True, True)
    assert case.result(1.01)["status"] == "fail"
