"""torchao 0.17.0: FP8 training, and weights in int8 and int4, all in bf16 models.

Its kernels are torch's operators, so that is where the faults go. It is imported late, so other trials run without it.
"""

import contextlib
import copy
import functools
import itertools
from collections import OrderedDict

import torch
from torch import nn

import gm

from .trial import PHASES, Fault, Trainer, Trial

WIDTH = 128
BUDGET = 0.15  # FP8 puts the gradients of this model off by about 9%
BEYOND_BUDGET = 0.3


def fp8(model):
    from torchao.float8 import convert_to_float8_training

    return convert_to_float8_training(model)


def int8(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig(version=2, set_inductor_config=False))  # which would switch TF32 on
    return model


def int4(model):
    from torchao.quantization import Int4WeightOnlyConfig, quantize_

    quantize_(model, Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d", set_inductor_config=False))
    return model


def _fault(operator, phase, first_dtype):
    """Only calls whose first argument has this dtype go wrong. In FP8, gradients are e5m2 and all else is e4m3."""

    @contextlib.contextmanager
    def plant(enlarge):
        def faulty(kernel, keys, *args, **kwargs):
            result = kernel.call_boxed(keys, *args, **kwargs)
            return enlarge(result) if args[0].dtype == first_dtype else result

        key = "CUDA" if torch.cuda.is_available() else "CPU"
        kernel = torch.library.get_kernel(f"aten::{operator}", key)
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl(operator, functools.partial(faulty, kernel), key, with_keyset=True)
            yield

    return Fault(operator, phase, plant)


def _mlp(convert, device):
    layers = OrderedDict(up=nn.Linear(WIDTH, 2 * WIDTH), act=nn.GELU(), down=nn.Linear(2 * WIDTH, WIDTH))
    model = gm.seeded(nn.Sequential(layers)).bfloat16()
    return convert(model.to(device)) if convert else model, gm.randn(192, WIDTH).bfloat16()


def _training(convert, device):
    model, x = _mlp(convert, device)
    return Trainer(model, lambda model, x: nn.functional.mse_loss(model(x).float(), x.float())).run, x


def _fp8_form(model, inputs):
    fp8(model if isinstance(model, nn.Module) else model.__self__.model)
    return model


# torchao's own tests, in 0.17.0: each input's shape, its layers' widths, whether they have a bias, and the least SQNR
# in dB of the output and of the weight's gradient.
_TESTS = {
    # test/float8/test_base.py, test_linear_from_config_params
    fp8: ([((16, 16), 32), ((2, 16, 16), 32), ((3, 2, 16, 16), 32)], True, (18, 17)),
    # test/quantization/quantize_/workflows/int8/test_int8_tensor.py, test_int8_linear_variants
    int8: ([((128, 128), 256, 128), ((32, 128, 256), 64, 256)], False, (20,)),
    # test/quantization/quantize_/workflows/int4/test_int4_tile_packed_to_4d_tensor.py, test_linear
    int4: ([((128, 128), 256), ((32, 128, 128), 512), ((2, 32, 128, 128), 256)], True, (20,)),
}


def _own_test(convert, device, planted):
    sizes, bias, least = _TESTS[convert]

    def results(model, x):
        y = model(x)
        return (y, *torch.autograd.grad(y.sum(), model[0].weight)) if convert is fp8 else (y,)

    for shape, *widths in sizes:
        torch.manual_seed(0)
        layers = (nn.Linear(*pair, bias=bias) for pair in itertools.pairwise((shape[-1], *widths)))
        model, x = nn.Sequential(*layers).to(device, torch.bfloat16), torch.randn(shape).to(device, torch.bfloat16)
        expected, converted = results(model, x), convert(copy.deepcopy(model))
        with planted():
            actual = results(converted, x)
        for signal, noisy, decibels in zip(expected, actual, least, strict=True):
            if not 20 * (signal.float().norm() / (signal - noisy).float().norm()).log10() >= decibels:
                return False
    return True


def trials() -> dict[str, Trial]:
    def fp8_faults():
        dtypes = torch.float8_e4m3fn, torch.float8_e5m2
        return [_fault("_scaled_mm", phase, dtype) for phase, dtype in zip(PHASES, dtypes, strict=True)]

    def tested(convert, options, faults, **more):
        build, test = functools.partial(_mlp, convert), functools.partial(_own_test, convert)
        return Trial(build, options, faults, own_test=test, **more)

    def int4_faults():
        return [_fault("_weight_int4pack_mm", "forward", torch.bfloat16)]

    def form(build, **options):
        options["forms"] = gm.Form("fp8", _fp8_form, budget=BUDGET)
        return Trial(functools.partial(build, None), options, fp8_faults(), gain=BEYOND_BUDGET)

    return {
        "fp8": tested(fp8, {"backward": True}, fp8_faults()),
        "fp8-training": Trial(functools.partial(_training, fp8), {}, fp8_faults()),
        "fp8-form": form(_mlp, backward=True),
        "fp8-form-training": form(_training),
        "int8": tested(int8, {}, [_fault("mm", "forward", torch.bfloat16)]),
        "int4": tested(int4, {}, int4_faults(), portable=False),
    }
