"""The criteria of Liger's own tests: the shapes, inputs and tolerances of test/transformers/test_KERNEL.py in 0.8.2.

Each compares with eager torch in the same dtype, as the formulas here are written. Only default options are tried.
"""

import torch


def angles(tokens, width):
    """The cosines and sines of a Llama."""
    turns = torch.arange(tokens).double()[None, :, None] * 1e4 ** -(torch.arange(0, width, 2).double() / width)
    return turns.cos().repeat(1, 1, 2).float(), turns.sin().repeat(1, 1, 2).float()


def _rms_norm(*shape):
    return lambda kernel, x, weight: kernel(x, weight, 1e-6), [torch.randn(shape), torch.ones(shape[-1])]


def _layer_norm(*shape):
    leaves = [torch.randn(shape), torch.ones(shape[-1]), torch.zeros(shape[-1])]
    return lambda kernel, *leaves: kernel(*leaves, 1e-6), leaves


def _swiglu(rows, tokens, width, inner):
    leaves = [torch.randn(shape) for shape in ((rows, tokens, width), (width, inner), (width, inner), (inner, width))]
    return lambda kernel, x, gate, up, down: kernel(x @ gate, x @ up) @ down, leaves


def _rope(rows, tokens, q_heads, k_heads, width):
    leaves = [torch.randn(rows, tokens, heads, width).transpose(1, 2) for heads in (q_heads, k_heads)]
    tables = angles(tokens, width)
    return lambda kernel, q, k: kernel(q, k, *(table.to(q) for table in tables)), leaves


def _linear_loss(rows, width, classes):
    target = torch.randint(classes, (rows,))
    target[torch.randperm(rows)[: rows // 4]] = -100  # there, any number up to half
    leaves = [torch.randn(rows, width), torch.rand(classes, width), torch.rand(classes)]
    return lambda kernel, x, weight, bias: kernel(x, weight, target.to(x.device), bias)[0], leaves


# By kernel: what draws a call, its shapes with the smallest first, and (atol, rtol) in float32 and in bfloat16.
_TESTS = {
    "rms_norm": (_rms_norm, [(5, 123, 123), (2, 128, 512)], (1e-4, 1e-6), (2e-1, 2e-2)),
    "layer_norm": (
        _layer_norm,
        [(2, 8, 64), (4, 16, 128), (1, 1, 1023), (3, 7, 256), (1, 1, 1500)],
        (1e-5, 1e-5),
        (2e-2, 2e-2),
    ),
    "swiglu": (_swiglu, [(6, 42, 123, 431), (2, 256, 256, 512)], (1.0, 1e-5), (1e4, 1e-2)),
    # Of its seven shapes, the smallest and the one with the longest sequence.
    "rope": (_rope, [(1, 128, 32, 8, 64), (1, 8192, 32, 8, 128)], (1e-5, 1e-5), (1e-1, 1e-5)),
    # For the mean. Its tolerances for the sum are wider.
    "fused_linear_cross_entropy": (_linear_loss, [(188, 31, 123), (1024, 1024, 4096)], (1e-5, 5e-4), (5e-3, 5e-2)),
}


def _results(call, kernel, leaves):
    """The outputs and the gradients. Every call gets the same incoming ones, which a kernel may overwrite."""
    leaves = [leaf.clone().requires_grad_() for leaf in leaves]
    outputs = call(kernel, *leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.manual_seed(1)
    incoming = [torch.randn(y.shape, device=y.device).to(y) if y.ndim else torch.ones_like(y) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, incoming)]


def passes(name, kernel, formula, dtype, device, planted) -> bool:
    draw, shapes, *limits = _TESTS[name]
    atol, rtol = limits[dtype == torch.bfloat16]
    for shape in shapes[: 1 if device == "cpu" else None]:
        torch.manual_seed(0)
        call, leaves = draw(*shape)
        leaves = [leaf.to(device, dtype) for leaf in leaves]
        expected = _results(call, formula, leaves)
        with planted():
            actual = _results(call, kernel, leaves)
        if not all(torch.allclose(*pair, rtol=rtol, atol=atol) for pair in zip(expected, actual, strict=True)):
            return False
    return True
