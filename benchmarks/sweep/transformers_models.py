"""Architectures of transformers, with two layers of width 64."""

import transformers

import gm

from .architecture import Architecture

_VOCABULARY, _TOKENS = 256, 16
# Each config takes those of these that it has. They are the same few sizes, under every name that they go by.
_SIZES = {
    _VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size",
    128: """intermediate_size ffn_dim d_ff dff n_inner d_inner encoder_ffn_dim decoder_ffn_dim hidden_dim
        ffn_hidden_size max_position_embeddings n_positions max_seq_len""",
    64: "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim pooler_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size",
    16: "head_dim d_kv d_head",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads
        num_local_experts num_experts n_routed_experts""",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers
        num_key_value_heads num_experts_per_tok""",
}
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


def _config(kind, options):
    config_class = transformers.CONFIG_MAPPING[kind]
    defaults = vars(config_class())
    small = {name: size for size, names in _SIZES.items() for name in names.split()} | _TOKEN_IDS | {"use_cache": False}
    return config_class(**{name: value for name, value in small.items() if name in defaults} | options)


def _model(auto_class, inputs):
    def recipe(kind, **options):
        return lambda: (getattr(transformers, auto_class).from_config(_config(kind, options)), inputs())

    return recipe


def _tokens(seed=1, length=_TOKENS):
    return (gm.rand(1, length, seed=seed) * (_VOCABULARY - 8)).long() + 5


def _images():
    return {"pixel_values": gm.randn(2, 3, 32, 32, seed=1)}


def _inputs(name, *shape, decodes=False):
    return lambda: {name: gm.randn(*shape, seed=1)} | ({"decoder_input_ids": _tokens(2, 8)} if decodes else {})


_causal = _model("AutoModelForCausalLM", lambda: {"input_ids": _tokens()})
_encoder = _model("AutoModel", lambda: {"input_ids": _tokens()})
_translator = _model("AutoModelForSeq2SeqLM", lambda: {"input_ids": _tokens(), "decoder_input_ids": _tokens(2, 8)})
_vision = _model("AutoModel", _images)
_waveform = _model("AutoModel", _inputs("input_values", 1, 400))
_spectrogram = _model("AutoModel", _inputs("input_values", 1, 32, 32))
_transcriber = _model("AutoModelForSpeechSeq2Seq", _inputs("input_features", 1, 16, 32, decodes=True))


def _plain(recipe, kinds, **options):
    return {kind: recipe(kind, **options) for kind in kinds.split()}


_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_PATCHES = {"image_size": 32, "patch_size": 8}
_WAVES = {"conv_dim": (32, 32), "conv_stride": (5, 4), "conv_kernel": (10, 4), "num_conv_pos_embedding_groups": 4}

_CAUSAL = {
    **_plain(_causal, "llama gpt2 qwen2 qwen3 gemma opt bloom falcon gpt_neox gpt_bigcode phi phi3 olmo olmo2"),
    **_plain(_causal, "stablelm starcoder2 cohere granite persimmon nemotron glm glm4 xglm biogpt mpt ctrl openai-gpt"),
    **_plain(_causal, "mistral gemma2 gemma3_text", sliding_window=8),
    **_plain(_causal, "gptj codegen", rotary_dim=8),
    "gpt_neo": _causal("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=8),
    "mamba": _causal("mamba", state_size=4, num_hidden_layers=1),
    "recurrent_gemma": _causal("recurrent_gemma", lru_width=64, block_types=("recurrent", "attention")),
}
_EXPERTS = {
    **_plain(_causal, "mixtral qwen2_moe qwen3_moe olmoe granitemoe phimoe"),
    "deepseek_v3": _causal(
        "deepseek_v3", **_LATENT, head_dim=8, num_key_value_heads=4, first_k_dense_replace=1, n_group=1, topk_group=1
    ),
    "glm4_moe": _causal("glm4_moe"),
    "gpt_oss": _causal("gpt_oss", sliding_window=8),
    "jetmoe": _causal("jetmoe", kv_channels=16),
    "ernie4_5_moe": _causal("ernie4_5_moe", moe_num_experts=4, moe_k=2),
    "switch_transformers": _translator(
        "switch_transformers", num_sparse_encoder_layers=1, num_decoder_layers=1, num_sparse_decoder_layers=0
    ),
}
_ENCODERS = {
    **_plain(_encoder, "bert roberta-prelayernorm distilbert albert electra mpnet deberta roformer megatron-bert"),
    **_plain(_encoder, "convbert squeezebert fnet xlm xlnet rembert layoutlm"),
    "deberta-v2": _encoder("deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=8),
    "mobilebert": _encoder("mobilebert", embedding_size=32, intra_bottleneck_size=32, num_feedforward_networks=2),
    "modernbert": _encoder("modernbert", local_attention=8, cls_token_id=1, sep_token_id=2),
    "esm": _encoder("esm", position_embedding_type="rotary"),
    "nystromformer": _encoder("nystromformer", conv_kernel_size=5),
    "longformer": _encoder("longformer", attention_window=8, num_hidden_layers=1),
}
_ENCODER_DECODERS = {
    **_plain(_translator, "t5 mt5 umt5 bart mbart pegasus marian m2m_100 blenderbot-small"),
    "longt5": _translator("longt5", local_radius=3, num_layers=1, num_decoder_layers=1),
}
_VISION = {
    **_plain(_vision, "vit dinov2 clip_vision_model data2vec-vision", **_PATCHES),
    "yolos": _vision("yolos", image_size=[32, 32], patch_size=8, num_detection_tokens=4),
    "segformer": _vision(
        "segformer",
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[32, 64],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[2, 4],
        mlp_ratios=[2, 2],
    ),
    "cvt": _vision("cvt", embed_dim=[16, 32, 48], num_heads=[1, 2, 2], depth=[1, 2, 3]),
    "bit": _vision("bit", embedding_size=32, hidden_sizes=[64, 128], depths=[1, 1], num_groups=4),
}
_AUDIO = {
    **_plain(_waveform, "wav2vec2 wavlm", **_WAVES, num_conv_pos_embeddings=8),
    "wav2vec2-conformer": _waveform(
        "wav2vec2-conformer", **_WAVES, conv_depthwise_kernel_size=7, max_source_positions=64
    ),
    "data2vec-audio": _waveform("data2vec-audio", **_WAVES, num_conv_pos_embeddings=2, conv_pos_kernel_size=5),
    "ast": _spectrogram("audio-spectrogram-transformer", max_length=32, num_mel_bins=32, patch_size=12),
    "whisper": _transcriber("whisper", num_mel_bins=16, max_source_positions=16, max_target_positions=16),
}
_FAMILIES = {
    "causal": _CAUSAL,
    "experts": _EXPERTS,
    "encoder": _ENCODERS,
    "encoder-decoder": _ENCODER_DECODERS,
    "vision": _VISION,
    "audio": _AUDIO,
}
ARCHITECTURES = [
    Architecture(f"hf_{name.replace('-', '_')}", family, make)
    for family, models in _FAMILIES.items()
    for name, make in models.items()
]
