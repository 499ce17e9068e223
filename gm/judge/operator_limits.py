"""The limit of an operator's call. The trusted computation is torch's healthy kernel, whose error was measured."""

from __future__ import annotations

import functools
import re

import torch

from gm.environment.detect import CPU, TORCH_RELEASE
from gm.environment.flags import Flags
from gm.judge.errors import is_judged
from gm.limits import OPERATOR, TF32_PRODUCT, TF32_UNIT
from gm.run.decisions import kind_of
from gm.run.operators import Call, Operator
from gm.schema import RelativeError
from gm.tensors.kinds import SIXTEEN_BITS, is_float8, is_inexact, unit_of

# The errors of healthy kernels that are over the floor, as multiples of it. `benchmarks/operators.py` finds them.
_TERM_BY_TERM = 8  # a sum that is kept in 16 bits: its limit covers about 3,000 terms
_AT_16_BITS = {
    **dict.fromkeys(("index_add", "index_put", "_index_put_impl", "_unsafe_index_put", "index_reduce"), _TERM_BY_TERM),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce", "put", "col2im", "prod", "cumprod"), _TERM_BY_TERM),
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only", "embedding_renorm"), _TERM_BY_TERM),
    "_unsafe_masked_index_put_accumulate": _TERM_BY_TERM,
    **dict.fromkeys(("grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler"), 3),
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training"), 1.1),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits"), 1),
    **{"logit": 2.5, "convolution_backward": 1.6, "_trilinear": 1.5, "sub": 1.4, "special_xlog1py": 1.25},
}
_NORMS = ("native_layer_norm", "native_layer_norm_backward", "native_group_norm", "native_group_norm_backward")
_NORMS_IN_FLOAT32 = 32  # batch norms too. Some take the variance as E[x²] - E[x]², and reach 4,200 roundings
# By a filter's size: the RMS error of cuDNN's Winograd kernel for its gradient, in roundings of float32, over the root
# of the number of terms. On an H200 it reached 0.84 and 360, which is 0.3% for 5 x 5 in a batch of 32 x 52 x 52.
_WINOGRAD, _WINOGRAD_WORST = {(3, 3): 1, (5, 5): 400}, 30  # the worst element was up to 27 times as far off
_WITH_CUDNN = ("cuda",)
FILTER = 1  # the place of that gradient in what the operator returns
# These have many right results, as with the signs of eigenvectors, or jump, or lose accuracy by design, or are whole
# layers. The module around them is judged.
_NOT_JUDGED = re.compile(
    r"(.*_)?(linalg|svd|geqrf|fmod|remainder|nextafter|grid_sampler_[23]d_backward"
    r"|euclidean_dist|cdist|rnn|lstm|gru|multi_head_attention)(_.*)?"
)


def has_one_right_result(call: Call) -> bool:
    return _is_judged(call.operator) and kind_of(call) != "step" and not call.argument("dropout_p")


def limit_of(call: Call) -> RelativeError | None:
    """By the coarsest dtype among the arguments. None if none of them rounds."""
    operator, tensors = call.operator, [tensor for tensor in call.tensors() if is_inexact(tensor)]
    dtypes = {tensor.dtype for tensor in tensors if tensor.element_size() > 1}
    asked = call.argument("dtype") or call.argument("out_dtype")
    dtypes |= {asked} if dtypes and asked in SIXTEEN_BITS else set()
    if operator.factors and any(map(is_float8, tensors)):  # tensor cores add such products up in about 14 bits
        dtypes.add(torch.bfloat16)
    unit = max(map(unit_of, dtypes), default=0.0)
    if unit < unit_of(torch.float32) or not all(is_judged(t) or is_float8(t) or not t.numel() for t in tensors):
        return None
    if unit == unit_of(torch.float32) and _may_multiply(operator):
        flags = Flags.current(tensors[0].device)
        if flags.matmul == "medium":
            return TF32_PRODUCT.floor(unit_of(torch.bfloat16))
        if flags.matmul == "high" or (flags.cudnn_tf32 and "conv" in operator.name):
            return TF32_PRODUCT.floor(TF32_UNIT)
    return _limit(operator, unit, tensors[0].device == CPU)


def has_cudnn(device: torch.device) -> bool:
    return device.type in _WITH_CUDNN


def winograd_limit(call: Call) -> RelativeError | None:
    """Of the filter's gradient, if this is a convolution for which cuDNN may take that kernel by default."""
    if call.operator.name != "convolution_backward" or not call.operator.is_torchs:
        return None
    upstream, weight = call.argument("grad_output"), call.argument("weight")
    is_taken = has_cudnn(weight.device) and weight.dtype == torch.float32 and weight.shape[2:] in _WINOGRAD
    if not is_taken or {*call.argument("stride"), *call.argument("dilation")} != {1}:
        return None
    rms = _WINOGRAD[weight.shape[2:]] * (upstream.numel() / upstream.shape[1]) ** 0.5 * unit_of(torch.float32)
    return OPERATOR.limit(RelativeError(rms, _WINOGRAD_WORST * rms)) if call.argument("output_mask")[FILTER] else None


@functools.cache
def _limit(operator: Operator, unit: float, is_on_cpu: bool) -> RelativeError:
    return OPERATOR.limit(OPERATOR.floor(unit).times(_trusted(operator, unit, is_on_cpu)), unit)


def _trusted(operator: Operator, unit: float, is_on_cpu: bool) -> float:
    """0 for a kernel that rounds once, and for any of another library."""
    parameters = operator.parameters
    if not operator.is_torchs:
        return 0
    if unit == unit_of(torch.float32):
        return _NORMS_IN_FLOAT32 * ("running_mean" in parameters or operator.name in _NORMS)
    if operator.factors and is_on_cpu and TORCH_RELEASE < (2, 2):
        return _TERM_BY_TERM  # as these releases multiply matrices there
    is_summed = (operator.is_backward and not operator.is_attention) or "reduction" in parameters
    return _AT_16_BITS.get(operator.name, _TERM_BY_TERM * is_summed)


@functools.cache
def _is_judged(operator: Operator) -> bool:
    return not (operator.is_torchs and _NOT_JUDGED.fullmatch(operator.name))


def _may_multiply(operator: Operator) -> bool:
    """Fused layers and other libraries' operators can hold products too."""
    is_fused = operator.name in ("_transformer_encoder_layer_fwd", "_trilinear")
    return bool(operator.factors) or is_fused or not operator.is_torchs
