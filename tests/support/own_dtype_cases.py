"""Models that compute something else, or nothing, if they are handed float64. With FAULT=1 each has a small fault.

This is a case file. `EXPECTED` holds the cause and the place of each fault.
"""

import ctypes
import os

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import gm

SHORT = (torch.bfloat16, torch.float16)
EXPECTED = {}


def fault(factor, healthy=1):
    return factor if os.environ.get("FAULT") else healthy


class Middle(nn.Linear):
    def __init__(self, compute):
        super().__init__(32, 32)
        self.compute = compute

    def forward(self, x):
        return self.compute(super().forward(x), self)


def net(compute, dtype):
    model = gm.seeded(nn.Sequential(nn.Linear(32, 32), nn.SiLU(), Middle(compute), nn.Tanh(), nn.Linear(32, 16)))
    return model.eval().to(dtype), gm.randn(2, 16, 32).to(dtype)


def whole(cause, where, since=(1, 13), **options):
    def declare(build):
        if torch.__version__ >= since:
            EXPECTED[build.__name__] = cause, where
            gm.case(**options)(build)

    return declare


def middle(cause="model", where="2", dtype=torch.bfloat16, since=(2, 2), **options):
    """Before 2.2, torch's own 16-bit products are too rough on a CPU."""

    def declare(compute):
        if torch.__version__ >= since:
            EXPECTED[compute.__name__] = cause, where
            gm.case(name=compute.__name__, **options)(lambda: net(compute, dtype))

    return declare


def heads(y):
    return y.unflatten(-1, (2, 16)).transpose(1, 2)


@middle()
def asserts_its_dtype(y, _):
    assert y.dtype == torch.bfloat16
    return y * fault(1.002)


@middle(dtype=torch.float32, since=(1, 13))
def asserts_float32(y, layer):
    assert y.dtype == layer.weight.dtype == torch.float32
    return y * fault(1.0002)


@middle("backend")
def has_a_16_bit_branch(y, _):
    return y * fault(1.001) if y.dtype in SHORT else y


@middle("backend", dtype=torch.float32, precisions="bf16")
def branches_under_autocast(y, _):
    return y * fault(1.001) if y.dtype in SHORT else y


@middle("backend", dtype=torch.float32, precisions="bf16")
def approximates_under_autocast(y, _):
    return F.hardswish(y) * fault(1.001) if y.dtype in SHORT else F.silu(y)


@middle()
def takes_eps_from_its_dtype(y, _):
    return y / (y.square().mean(-1, keepdim=True) + torch.finfo(y.dtype).eps * fault(2)).sqrt()


@middle(since=(2, 4))
def rms_norm_without_eps(y, _):
    return F.rms_norm(y * 1e-3, [32], eps=fault(1e-7, None))


@middle()
def makes_a_constant(y, _):
    return y * torch.tensor(fault(1.1705, 1.17), dtype=y.dtype, device=y.device)


@middle()
def asks_python(y, _):
    return y / (y.abs().max().item() * sum(y[0, 0].square().tolist()) * fault(1.001)) * 8


@middle(since=(2, 2))
def rounds_to_float8(y, _):
    scale = y.abs().amax(-1, keepdim=True) / 400
    return (y / scale).to(fault(torch.float8_e5m2, torch.float8_e4m3fn)).to(y.dtype) * scale


@middle(dtype=torch.float32)
def copies_into_float8(y, _):
    return torch.empty_like(y, dtype=torch.float8_e4m3fn).copy_(y * fault(1.002)).float()


@middle(since=(2, 7))
def multiplies_in_float8(y, layer):
    first, second = y.flatten(0, 1).to(torch.float8_e4m3fn), layer.weight.to(torch.float8_e4m3fn).t()
    scale = torch.full((), 0.5, device=y.device)
    with torch.backends.mkldnn.flags(enabled=False):  # on a CPU with AMX, oneDNN refuses it when held to SSE
        return torch._scaled_mm(first, second, scale * fault(1.001), scale, out_dtype=y.dtype)


@middle(since=(2, 10))
def multiplies_by_group(y, layer):
    stack, ends = torch.stack([layer.weight, layer.weight.flip(0)]), torch.tensor([8, 32], device=y.device).int()
    return torch._grouped_mm(y.flatten(0, 1), stack.mT, ends) * fault(1.001)


@middle(dtype=torch.float32, since=(1, 13))
def drops_mantissa_bits(y, _):
    y = y.clone()
    y.view(torch.int32).bitwise_and_(-(1 << fault(19, 18)))
    return y


@middle()
def scales_by_an_exponent(y, _):
    exponent = (y.abs().amax(-1, keepdim=True).view(torch.int16) >> 7) - 127
    return y * torch.exp2(-exponent.to(y.dtype)) * fault(1.001)


@middle(since=(2, 3))
def builds_a_causal_bias(y, _):
    from torch.nn.attention.bias import causal_lower_right
    from torch.nn.functional import scaled_dot_product_attention

    return scaled_dot_product_attention(heads(y)[:, :, 4:], heads(y), heads(y), causal_lower_right(12, 16)).transpose(
        1, 2
    ).flatten(2) * fault(1.001)


@middle(backward=True)
def attends_with_gradients(y, _):
    mixed = F.scaled_dot_product_attention(
        heads(y), heads(y.flip(-1)), heads(y), is_causal=True, scale=fault(0.251, 0.25)
    )
    return mixed.transpose(1, 2).flatten(2)


@middle(since=(2, 7))
def flexes(y, _):
    from torch.nn.attention.flex_attention import flex_attention

    def by_distance(score, batch, head, query, key):
        return score - (query - key).abs() * slope

    slope = fault(0.101, 0.1)
    return flex_attention(heads(y), heads(y), heads(y), score_mod=by_distance).transpose(1, 2).flatten(2)


@middle(since=(2, 7))
def has_a_condition(y, _):
    gain = fault(1.001)
    return torch.cond(y.square().sum() > 0, lambda t: t.sin() * gain, torch.cos, (y,))


@middle()
def infers(y, layer):
    with torch.inference_mode():
        return torch.einsum("bij,kj->bik", y, layer.weight).sort(-1).values * fault(1.001)


@middle(dtype=torch.float32, since=(1, 13))
def is_sparse(y, layer):
    return torch.sparse.mm(layer.weight.relu().to_sparse() * fault(1.0005), y.flatten(0, 1).T).T


@middle(dtype=torch.float32, since=(1, 13))
def is_complex(y, _):
    spectrum = torch.fft.rfft(y)
    return torch.fft.irfft(spectrum * spectrum.flip(-1).conj() / 8) * fault(1.0005)


@middle(since=(2, 2))
def is_mapped(y, _):
    return torch.vmap(torch.func.grad(lambda row: row.sin().square().sum()))(y) * fault(1.001)


@middle()
def goes_through_numpy(y, _):
    assert y.dtype == torch.bfloat16
    return torch.from_numpy(np.sin(y.float().cpu().numpy()) * np.float32(fault(1.001))).to(y)


@middle("precision", "output", dtype=torch.float32, since=(1, 13))
def rounds_by_adding_a_constant(y, _):
    return (y * 4 + fault(0, 1.5 * 2**23)) - fault(0, 1.5 * 2**23)


@middle("precision")
def chooses_by_float32_scores(y, _):
    scores = y.float().sigmoid() + 12
    return y * torch.zeros_like(y).scatter(-1, scores.to(fault(y.dtype, scores.dtype)).topk(8).indices, 1)


def unseen(y, gain):
    """As a kernel that is no operator: it is handed two addresses."""
    y, out = y.cpu().contiguous(), torch.empty(y.shape, dtype=y.dtype)
    with torch.utils._mode_utils.no_dispatch():
        result = (y.float().sin() * gain).to(y.dtype)
    ctypes.memmove(out.data_ptr(), result.data_ptr(), y.numel() * y.element_size())
    return out


@middle("backend")
def has_an_unseen_kernel(y, _):
    return unseen(y, fault(1.02) if y.dtype in SHORT else 1).to(y.device)


LIBRARY = torch.library.Library(f"own_dtypes_{os.urandom(4).hex()}", "DEF")
LIBRARY.define("swish(Tensor x) -> Tensor")


def swish(x):
    assert x.dtype == torch.bfloat16, "this operator takes bf16 only"
    return (x.float() * x.float().sigmoid() * fault(1.001)).bfloat16()


LIBRARY.impl("swish", swish, "CompositeExplicitAutograd")


@middle()
def calls_a_16_bit_operator(y, _):
    return getattr(torch.ops, LIBRARY.ns).swish(y)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[0] ** 2 * (3 * fault(1.002) if upstream.dtype in SHORT else 3)


@middle("backend", backward=True)
def has_a_16_bit_backward(y, _):
    return Cube.apply(y)


@whole("backend", "torch.compile", since=(2, 6))
def is_miscompiled():
    model, x = net(lambda y, _: y + fault(0.002, 0) if torch.compiler.is_compiling() else y, torch.bfloat16)
    return torch.compile(model, backend="aot_eager"), x


@whole("backend", "torch.compile", since=(2, 6))
def is_miscompiled_at_16_bits():
    def compute(y, _):
        return y * fault(1.02) if torch.compiler.is_compiling() and y.dtype in SHORT else y

    model, x = net(compute, torch.bfloat16)
    return torch.compile(model, backend="aot_eager"), x


@whole("backend", "torch.compile", since=(2, 6))
def is_miscompiled_behind_labels():
    model, x = net(lambda y, _: y * fault(1.001) if torch.compiler.is_compiling() else y, torch.float32)
    compiled = torch.compile(model, backend="aot_eager")
    return lambda x: compiled(x).argmax(-1), x


@whole("model", "(scores)")
def gives_a_share():
    model, x = net(lambda y, _: y, torch.float32)
    return lambda x: (model(x) * fault(1.001) > 0.1).float().mean(), x


@whole("model", "2")
def gives_labels():
    model, x = net(lambda y, _: y * fault(1.001), torch.float32)
    return lambda x: model(x).argmax(-1), x


@whole("model", "(scores)")
def gives_a_mask():
    model, x = net(lambda y, _: y, torch.float32)
    return lambda x: ((model(x) * fault(1.001)).sigmoid() > 0.5).float(), x


@whole("model", "(scores)")
def samples_with_numpy():
    model, x = net(lambda y, _: y, torch.float32)

    def sample(x):
        odds = (model(x[0, 0]) * fault(1.001)).softmax(-1).cpu().numpy().astype(float)
        return f"token {np.random.default_rng(0).choice(16, p=odds / odds.sum())}"

    return sample, x


@whole("model", "0.(scores)")
def decodes():
    model, x = net(lambda y, _: y, torch.float32)

    def decode(x):
        for row in x[0, :3]:
            yield (model(row) * fault(1.001)).argmax()

    return decode, x


@whole("model", "0")
def takes_a_view():
    model, x = net(lambda y, _: y, torch.float32)
    model[0].register_forward_pre_hook(lambda _, x: fault(x[0].as_strided(x[0].shape, (512, 32, 1), 0), x[0]))
    return model, torch.cat([x, x.flip(0)], -1)[..., 32:]


@whole("structure", "input.0.(written)")
def scribbles_on_its_input():
    model, x = net(lambda y, _: y, torch.float32)
    return lambda x: model(x.data.relu_() if fault(2) == 2 else x.relu()), x


@whole("model", "input.1.(written)")
def fills_a_cache():
    model, x = net(lambda y, _: y, torch.float32)

    def run(x, cache):
        cache[:, fault(4, 3)] = x[:, 0]
        return model(x)

    return run, (x, torch.zeros(2, 8, 32))


@whole("model", "2", since=(2, 2), precisions="bf16")
def trains_with_a_closure():
    model, x = net(lambda y, _: y * fault(1.002) if y.dtype in SHORT else y, torch.float32)

    def train(x):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def evaluate():
            optimizer.zero_grad()
            (loss := model(x).float().square().mean()).backward()
            return loss

        yield optimizer.step(evaluate)
        yield optimizer.step(closure=evaluate)

    return train, x
