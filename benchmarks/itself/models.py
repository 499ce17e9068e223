"""Tiny causal architectures of transformers, and the inputs of each form."""

import inspect

import torch
import transformers
from torch import Tensor, nn

import gm
from benchmarks.sweep.architecture import Architecture
from benchmarks.sweep.transformers_models import _LATENT, _config

_VOCABULARY = 100
_WINDOW = 5  # shorter than every row, so that tokens leave it
_PADDING = (0, 1, 4)  # of each row; the faults rely on a first row that has none


def _each(kinds: str, **options: object) -> dict[str, tuple[str, dict]]:
    return {kind: (kind, options) for kind in kinds.split()}


_MIXED = ["sliding_attention", "full_attention"]
_LINEAR = ["linear_attention", "full_attention"] * 2
_ROUTED = {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_MLA = _LATENT | {"head_dim": 8, "num_key_value_heads": 4}
# Scans go in blocks of 4 tokens, so that a sequence spans several.
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_n_groups": 1, "mamba_chunk_size": 4}
_NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 4, "n_groups": 1, "chunk_size": 4}
_ZAMBA = {"mamba_d_state": 4, "chunk_size": 4, "use_mamba_kernels": False}
_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}

_DENSE = {
    **_each("llama qwen2 qwen3 gemma gpt_neox falcon phi phi3 olmo olmo2 stablelm cohere granite persimmon"),
    **_each("nemotron glm4 smollm3 diffllama"),
    **_each("gptj codegen", rotary_dim=8),
}
_ABSOLUTE = {
    **_each("gpt2 gpt_bigcode opt biogpt xglm ctrl"),
    **_each("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=_WINDOW),
}
_ALIBI = {**_each("bloom mpt"), "falcon_alibi": ("falcon", {"alibi": True})}
_SLIDING = {
    **_each("mistral starcoder2", sliding_window=_WINDOW),
    **_each("gemma2 gemma3_text cohere2 olmo3 exaone4", sliding_window=_WINDOW, layer_types=_MIXED),
}
_EXPERTS = {
    **_each("mixtral qwen2_moe qwen3_moe olmoe granitemoe phimoe"),
    **_each("deepseek_v2 deepseek_v3", **_MLA, **_ROUTED, num_experts_per_tok=2),
    **_each("glm4_moe", **_ROUTED),
    **_each("gpt_oss", sliding_window=_WINDOW),
    **_each("jetmoe", kv_channels=16),
    **_each("ernie4_5_moe", moe_num_experts=4, moe_k=2),
    **_each("llama4_text", intermediate_size_mlp=128, attention_chunk_size=_WINDOW),
}
_STATE_SPACE = {
    **_each("mamba falcon_mamba", state_size=4),
    **_each("mamba2", state_size=4, num_heads=8, n_groups=1, chunk_size=4),
    **_each("rwkv", attention_hidden_size=64),
    **_each("jamba", num_hidden_layers=3, attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False),
    **_each("bamba", **_MAMBA2, num_hidden_layers=3, attn_layer_indices=[1]),
    **_each("falcon_h1", **_MAMBA2, mamba_d_ssm=128),
    **_each("granitemoehybrid", **_MAMBA2, num_hidden_layers=3, layer_types=["mamba", "attention", "mamba"]),
    **_each("nemotron_h", **_NEMOTRON, hybrid_override_pattern="M*M-"),
    **_each("zamba2", **_ZAMBA, num_hidden_layers=3, layers_block_type=["mamba", "hybrid", "mamba"]),
    **_each("lfm2", num_hidden_layers=3, layer_types=["conv", "full_attention", "conv"]),
    **_each("qwen3_next qwen3_5_text", **_DELTA, num_hidden_layers=4, layer_types=_LINEAR),
    **_each("minimax", num_hidden_layers=4, layer_types=_LINEAR, block_size=4),
    **_each("recurrent_gemma", num_hidden_layers=4, lru_width=64, attention_window_size=_WINDOW),
}
ARCHITECTURES = _DENSE | _ABSOLUTE | _ALIBI | _SLIDING | _EXPERTS | _STATE_SPACE


def build(name: str, *, bf16: bool = False) -> nn.Module:
    kind, options = ARCHITECTURES[name]
    config = _config(kind, {"vocab_size": _VOCABULARY, "use_cache": True} | options)
    specimen = Architecture(name, "causal", lambda: (transformers.AutoModelForCausalLM.from_config(config), {})).build()
    return (specimen.with_16_bit_weights() if bf16 else specimen).model


def inputs_of(form: str, model: nn.Module) -> dict[str, Tensor]:
    """For `alone`, a batch padded on the left, with the positions that `generate` would give it."""
    if form == "cached":
        return {"input_ids": _tokens(2, 12).to(model.device)}
    mask = (torch.arange(10) >= torch.tensor(_PADDING)[:, None]).long()
    inputs = {"input_ids": _tokens(*mask.shape) * mask, "attention_mask": mask}
    if "position_ids" in inspect.signature(model.forward).parameters:
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def _tokens(*shape: int) -> Tensor:
    """None is one of the three special tokens."""
    return (gm.rand(*shape, seed=1) * (_VOCABULARY - 3)).long() + 3
