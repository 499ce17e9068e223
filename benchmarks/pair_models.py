"""Pairs of models that compute the same function, from libraries that share no code or module names.

Each builder imports what it needs, so that a missing package costs only its own pair. Weights start on the side of
transformers, and are converted for the other.
"""

import copy
import dataclasses
import math
import re
from collections.abc import Callable

import torch
from torch import Tensor, nn

import gm

# Small enough for one core. Two heads share each key, so that the Llamas' grouping is tested.
DEPTH, WIDTH, HEADS, KEY_HEADS, HIDDEN = 4, 64, 4, 2, 160
CLASSES, IMAGE, PATCH = 10, 32, 8
VOCABULARY, CONTEXT = 256, 64
VIT_EPS = 1e-6  # timm's and torchvision's; transformers defaults to 1e-12
LLAMA_EPS = 1e-5  # litgpt's and torchtune's; transformers defaults to 1e-6


def itself(model):
    return model


def logits(model):
    return lambda inputs: model(inputs).logits


def float_logits(model):
    """Call a model of transformers so that it gives float32, as torchtune's always do."""
    return lambda inputs: model(inputs).logits.float()


@dataclasses.dataclass(frozen=True)
class Pair:
    actual: nn.Module
    expected: nn.Module
    inputs: tuple[Tensor, ...]
    blocks: tuple[str, ...]  # the names of the blocks of `actual`
    inner: str  # a module within each block whose scale no norm undoes
    call_actual: Callable = itself  # from a model to the function that is compared
    call_expected: Callable = itself
    finish: Callable = itself  # what a user does to `actual` once it is loaded in its dtype

    def sides(self):
        return self.call_actual(self.actual), self.call_expected(self.expected)

    def loaded(self, dtype, device):
        """A copy that is ready to run, with weights and float inputs in `dtype`."""
        return dataclasses.replace(
            self,
            actual=self.finish(_loaded(self.actual, dtype, device)),
            expected=_loaded(self.expected, dtype, device),
            inputs=tuple(x.to(device, dtype if x.is_floating_point() else x.dtype) for x in self.inputs),
            finish=itself,
        )


def _loaded(model, dtype, device):
    """Copy a model and cast what a checkpoint holds. Rotary tables stay in float32, as `from_pretrained` has them."""
    model = copy.deepcopy(model).to(device).eval()
    for tensor in model.state_dict(keep_vars=True).values():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
    return model


def _images(size):
    return (gm.randn(2, 3, size, size, seed=1),)


def _tokens(vocabulary):
    return ((gm.rand(2, 16, seed=1) * vocabulary).long(),)


def _numbered(pattern, count=DEPTH):
    return tuple(pattern.format(index) for index in range(count))


def _renamed(weights, rules):
    """Apply each rule, a pattern and its replacement, to each name in turn."""
    for pattern, replacement in rules.items():
        weights = {re.sub(pattern, replacement, name): tensor for name, tensor in weights.items()}
    return weights


def _with_joined_qkv(weights):
    """Replace each `q_proj`, `k_proj` and `v_proj` with one `qkv`."""
    joined = dict(weights)
    for name in weights:
        if ".q_proj." in name:
            parts = [joined.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            joined[name.replace("q_proj", "qkv")] = torch.cat(parts)
    return joined


def _vit_pair(expected, rules):
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(
        hidden_size=WIDTH,
        num_hidden_layers=DEPTH,
        num_attention_heads=HEADS,
        intermediate_size=HIDDEN,
        image_size=IMAGE,
        patch_size=PATCH,
        num_labels=CLASSES,
        layer_norm_eps=VIT_EPS,
    )
    actual = gm.seeded(ViTForImageClassification(config))
    expected.load_state_dict(_renamed(_with_joined_qkv(actual.state_dict()), rules))
    return Pair(actual, expected, _images(IMAGE), _numbered("vit.layers.{}"), "mlp.fc2", call_actual=logits)


def vit_timm():
    from timm.models.vision_transformer import VisionTransformer

    expected = VisionTransformer(
        IMAGE, PATCH, num_classes=CLASSES, embed_dim=WIDTH, depth=DEPTH, num_heads=HEADS, mlp_ratio=HIDDEN / WIDTH
    )
    rules = {
        "vit.embeddings.cls_token": "cls_token",
        "vit.embeddings.position_embeddings": "pos_embed",
        "vit.embeddings.patch_embeddings.projection": "patch_embed.proj",
        "vit.layers": "blocks",
        "attention.qkv": "attn.qkv",
        "attention.o_proj": "attn.proj",
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        "vit.layernorm": "norm",
        "classifier": "head",
    }
    return _vit_pair(expected, rules)


def vit_torchvision():
    from torchvision.models import VisionTransformer

    rules = {
        "vit.embeddings.cls_token": "class_token",
        "vit.embeddings.position_embeddings": "encoder.pos_embedding",
        "vit.embeddings.patch_embeddings.projection": "conv_proj",
        r"vit.layers\.": "encoder.layers.encoder_layer_",
        r"attention.qkv\.": "self_attention.in_proj_",
        "attention.o_proj": "self_attention.out_proj",
        "layernorm_before": "ln_1",
        "layernorm_after": "ln_2",
        "mlp.fc1": "mlp.0",
        "mlp.fc2": "mlp.3",
        "vit.layernorm": "encoder.ln",
        "classifier": "heads.head",
    }
    return _vit_pair(VisionTransformer(IMAGE, PATCH, DEPTH, HEADS, WIDTH, HIDDEN, num_classes=CLASSES), rules)


def _resnet_pair(expected, kind, widths):
    """Pair a ResNet of one block a stage with that of transformers. timm keeps torchvision's names."""
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(hidden_sizes=widths, depths=[1] * len(widths), layer_type=kind, num_labels=CLASSES)
    actual = gm.seeded(ResNetForImageClassification(config))
    rules = {
        "resnet.embedder.embedder.convolution": "conv1",
        "resnet.embedder.embedder.normalization": "bn1",
        r"resnet.encoder.stages.(\d).layers": lambda match: f"layer{int(match[1]) + 1}",
        r"layer\.(\d).convolution": lambda match: f"conv{int(match[1]) + 1}",
        r"layer\.(\d).normalization": lambda match: f"bn{int(match[1]) + 1}",
        "shortcut.convolution": "downsample.0",
        "shortcut.normalization": "downsample.1",
        "classifier.1": "fc",
    }
    expected.load_state_dict(_renamed(actual.state_dict(), rules))
    blocks = _numbered("resnet.encoder.stages.{}.layers.0", len(widths))
    images = _images(2 * IMAGE)  # the last stage then has more than one pixel
    return Pair(actual, expected, images, blocks, "layer.1.convolution", call_actual=logits)


def resnet_timm():
    from timm.models.resnet import Bottleneck, ResNet

    widths = [WIDTH, WIDTH, 2 * WIDTH, 2 * WIDTH]
    channels = tuple(width // Bottleneck.expansion for width in widths)
    return _resnet_pair(ResNet(Bottleneck, (1, 1, 1, 1), CLASSES, channels=channels), "bottleneck", widths)


def resnet_torchvision():
    from torchvision.models.resnet import BasicBlock, ResNet

    widths = [64, 128, 256, 512]  # torchvision has no option for them
    return _resnet_pair(ResNet(BasicBlock, [1, 1, 1, 1], CLASSES), "basic", widths)


def _llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        num_hidden_layers=DEPTH,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
        max_position_embeddings=CONTEXT,
        rms_norm_eps=LLAMA_EPS,
        use_cache=False,
    )
    return gm.seeded(LlamaForCausalLM(config))


def llama_litgpt():
    from litgpt import GPT

    actual = GPT.from_name(
        "Llama-2-7b-hf",
        block_size=CONTEXT,
        vocab_size=VOCABULARY,
        padded_vocab_size=VOCABULARY,
        n_layer=DEPTH,
        n_embd=WIDTH,
        n_head=HEADS,
        n_query_groups=KEY_HEADS,
        intermediate_size=HIDDEN,
    )
    rules = {
        "model.embed_tokens": "transformer.wte",
        "model.layers": "transformer.h",
        "model.norm": "transformer.ln_f",
        "self_attn.qkv": "attn.qkv",
        "self_attn.o_proj": "attn.proj",
        "input_layernorm": "norm_1",
        "post_attention_layernorm": "norm_2",
        "gate_proj": "fc_1",
        "up_proj": "fc_2",
        "down_proj": "proj",
    }
    expected = _llama()
    actual.load_state_dict(_renamed(_with_joined_qkv(expected.state_dict()), rules))
    return Pair(actual, expected, _tokens(VOCABULARY), _numbered("transformer.h.{}"), "mlp.proj", call_expected=logits)


def _interleaved(weight):
    """Reorder the rows of each head. torchtune rotates neighbours together, and transformers the two halves."""
    return weight.view(-1, 2, WIDTH // HEADS // 2, WIDTH).transpose(1, 2).reshape(weight.shape)


def llama_torchtune():
    from torchtune.models.llama2 import llama2

    actual = llama2(VOCABULARY, DEPTH, HEADS, KEY_HEADS, WIDTH, CONTEXT, intermediate_dim=HIDDEN)
    rules = {
        "model.embed_tokens": "tok_embeddings",
        "model.layers": "layers",
        "model.norm.weight": "norm.scale",
        "self_attn": "attn",
        "o_proj": "output_proj",
        "input_layernorm.weight": "sa_norm.scale",
        "post_attention_layernorm.weight": "mlp_norm.scale",
        "gate_proj": "w1",
        "down_proj": "w2",
        "up_proj": "w3",
        "lm_head": "output",
    }
    expected = _llama()
    weights = _renamed(expected.state_dict(), rules)
    weights |= {name: _interleaved(weight) for name, weight in weights.items() if re.search(r"\.[qk]_proj", name)}
    actual.load_state_dict(weights)
    return Pair(actual, expected, _tokens(VOCABULARY), _numbered("layers.{}"), "mlp.w2", call_expected=float_logits)


def lora():
    """Merged against unmerged. The merge follows the cast, so that in bf16 it rounds each sum as a user's does."""
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(_llama(), LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    adapters = nn.ModuleList(module for name, module in model.named_modules() if name.endswith(("lora_A", "lora_B")))
    gm.seeded(adapters)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.mul_(0.05)  # an update of about a tenth of the weight
    model.requires_grad_()  # peft freezes the base, whose gradients are the only ones that both sides have
    return Pair(
        model,
        model,
        _tokens(VOCABULARY),
        _numbered("model.layers.{}"),
        "mlp.down_proj",
        call_actual=logits,
        call_expected=logits,
        finish=lambda unmerged: unmerged.merge_and_unload(),
    )


class PortAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        query, key, value = (
            project(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for project in (self.query, self.key, self.value)
        )
        scores = query @ key.transpose(2, 3) / math.sqrt(query.shape[-1])
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
        mixed = scores.masked_fill(future, -math.inf).softmax(-1) @ value
        return self.out(mixed.transpose(1, 2).flatten(2))


class PortBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.before_attention, self.attention = nn.LayerNorm(width), PortAttention(width, heads)
        self.before_expand, self.expand = nn.LayerNorm(width), nn.Linear(width, 4 * width)
        self.activation, self.contract = nn.GELU("tanh"), nn.Linear(4 * width, width)

    def forward(self, x):
        x = x + self.attention(self.before_attention(x))
        return x + self.contract(self.activation(self.expand(self.before_expand(x))))


class Port(nn.Module):
    """GPT-2 as one would write it from the paper."""

    def __init__(self, vocabulary, context, width, heads, depth):
        super().__init__()
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.stack = nn.Sequential(*(PortBlock(width, heads) for _ in range(depth)))
        self.final_norm = nn.LayerNorm(width)

    def forward(self, tokens):
        x = self.words(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.final_norm(self.stack(x)) @ self.words.weight.T


def _port_weights(gpt2):
    weights = {}
    for name, tensor in gpt2.transformer.state_dict().items():
        tensor = tensor.t() if ".c_" in name else tensor  # Conv1D keeps its inputs first
        if "c_attn" in name:
            parts = zip(("query", "key", "value"), tensor.chunk(3), strict=True)
            weights |= {name.replace("c_attn", part): rows for part, rows in parts}
        else:
            weights[name] = tensor
    rules = {
        "wte": "words",
        "wpe": "positions",
        r"^h\.": "stack.",
        "ln_1": "before_attention",
        "ln_2": "before_expand",
        "ln_f": "final_norm",
        "attn.c_proj": "attn.out",
        "attn": "attention",
        "mlp.c_fc": "expand",
        "mlp.c_proj": "contract",
    }
    return _renamed(weights, rules)


def _port_pair(gpt2):
    config = gpt2.config
    port = Port(config.vocab_size, config.n_positions, config.n_embd, config.n_head, config.n_layer)
    port.load_state_dict(_port_weights(gpt2))
    blocks = _numbered("stack.{}", config.n_layer)
    return Pair(port, gpt2, _tokens(config.vocab_size), blocks, "contract", call_expected=logits)


def distilgpt2():
    from transformers import GPT2LMHeadModel

    return _port_pair(GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False))


def seeded_distilgpt2():
    """The same architecture, for a machine that cannot reach the hub."""
    from transformers import GPT2Config, GPT2LMHeadModel

    return _port_pair(gm.seeded(GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))))


PAIRS = {
    "vit-timm": vit_timm,
    "vit-torchvision": vit_torchvision,
    "resnet-timm": resnet_timm,
    "resnet-torchvision": resnet_torchvision,
    "llama-litgpt": llama_litgpt,
    "llama-torchtune": llama_torchtune,
    "lora": lora,
    "distilgpt2": distilgpt2,
}
WITHOUT_DOWNLOADS = PAIRS | {"distilgpt2": seeded_distilgpt2}
