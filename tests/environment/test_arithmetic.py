"""A precision is named by what the device really computes in."""

import json
import sys

import pytest
import torch

from gm.environment import arithmetic
from gm.environment.detect import CPU, why_unsupported
from gm.environment.flags import Flags, float32_flags
from gm.environment.tf32 import matmul_precision
from gm.errors import UsageError


@pytest.fixture
def rounding(monkeypatch):
    """Makes a library that drops the last bits of its operands when `bits()` says so."""

    def plant(name, bits):
        def product(x, y, real=getattr(torch, name)):  # noqa: B008
            rounded = (x.view(torch.int32) >> bits() << bits()).view(torch.float32)
            return real(rounded.double(), y.double()).float()  # a CPU with AMX obeys the flags itself

        monkeypatch.setattr(torch, name, product)

    arithmetic._precision.cache_clear()
    yield plant
    arithmetic._precision.cache_clear()


@pytest.mark.parametrize(("name", "bits", "words"), [("mm", 13, "products run in tf32"), ("conv2d", 16, "in bf16")])
def test_forced_rounding_is_an_error_and_no_skip(project, rounding, monkeypatch, name, bits, words):
    project.net()
    rounding(name, lambda: bits)
    monkeypatch.setenv("ONEDNN_DEFAULT_FPMATH_MODE", "ANY")
    done = project.gm("regenerate").expect(2)
    assert words in " ".join(done.text.split()) and "ONEDNN_DEFAULT_FPMATH_MODE" in done.text
    assert not project.pending() and not list(project.root.glob("goldens/net/*"))
    with pytest.raises(UsageError, match=words):
        Flags.current(CPU)


@pytest.mark.parametrize(
    ("lost", "named"),
    [({}, ["fp32", "fp32"]), ({"high": 13, "medium": 13}, ["tf32", "tf32"]), ({"medium": 16}, ["fp32", "bf16"])],
    ids=["neither", "TF32", "bfloat16"],
)
def test_flags_count_only_where_the_device_obeys_them(rounding, lost, named):
    rounding("mm", lambda: lost.get(matmul_precision(CPU), 0))
    for asked, precision in zip(("high", "medium"), named, strict=True):
        with float32_flags(Flags(True, asked)):
            assert Flags.current(CPU).precision == precision
    assert (why_unsupported(CPU, "tf32") is None) == ("high" in lost)


def test_the_probe_is_no_part_of_the_pass_that_asks_for_it(rounding):
    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, *_):
            raise AssertionError(function)

    random = torch.get_rng_state()
    with torch.autocast("cpu"), Watch():
        assert arithmetic.of_matmul(CPU, "highest") == "fp32"
    assert torch.equal(random, torch.get_rng_state())


def test_an_autocast_that_torch_would_ignore_is_unsupported():
    assert arithmetic.has_autocast(CPU, torch.bfloat16) and not arithmetic.has_autocast(CPU, torch.float64)


MEASURE = """
import json, sys, torch, gm
from gm.environment.detect import why_unsupported
from gm.environment.flags import Flags, float32_flags

device, found = torch.device(sys.argv[1]), {}
products = [(torch.mm, (512, 512), (512, 512)), (torch.conv2d, (8, 128, 32, 32), (128, 128, 3, 3))]
for precision in ("fp32", "tf32"):
    errors = []
    for product, *shapes in products:
        x, y = (gm.randn(*shape).to(device) for shape in shapes)
        with float32_flags(Flags.of(precision)):
            exact = product(x.double(), y.double())
            errors.append(float((product(x, y) - exact).norm() / exact.norm()))
    try:
        said = why_unsupported(device, precision)
    except gm.GmError as error:
        said = f"error: {error}"
    found[precision] = errors, said
print(json.dumps(found))
"""
ON_A_GPU = ("NVIDIA_TF32_OVERRIDE=1", "NVIDIA_TF32_OVERRIDE=0", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1", "NOTHING=1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "variable"),
    [
        pytest.param("cpu", "ONEDNN_DEFAULT_FPMATH_MODE=BF16", marks=[pytest.mark.fresh_processes, pytest.mark.extras]),
        *(pytest.param("cuda", variable, marks=pytest.mark.gpu) for variable in ON_A_GPU),
    ],
)
def test_the_probe_agrees_with_the_error_of_real_products(project, device, variable):
    name, value = variable.split("=")
    found = json.loads(project.run(sys.executable, "-c", MEASURE, device, **{name: value}).expect(0).out)
    is_rounded = {precision: max(errors) > 2e-5 for precision, (errors, _) in found.items()}
    if is_rounded["fp32"]:
        assert all(said.startswith("error") and name in said for _, said in found.values())
    else:
        assert found["fp32"][1] is None and (found["tf32"][1] is None) == is_rounded["tf32"]
        assert value != "0" or name in found["tf32"][1]
