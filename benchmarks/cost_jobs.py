"""The models of `benchmarks.cost`. Each function takes whether to load pretrained weights, and a length."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from torch import nn
from torch.nn import functional as F

import gm


class Job(NamedTuple):
    model: Callable
    inputs: dict[str, torch.Tensor]
    precision: str = "fp32"
    trains: bool = False


def quieten():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def tokens_of(vocabulary, *shape):
    return (gm.rand(*shape) * vocabulary).long()


def generating(model, count, **options):
    def generate(**inputs):
        return model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, do_sample=False, **options)

    return generate


def llama(layers, width, vocabulary=32_000):
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        max_position_embeddings=65_536,
    )
    return gm.seeded(transformers.LlamaForCausalLM(config))


def distilgpt2(pretrained, tokens=32):
    kind = transformers.GPT2LMHeadModel
    model = (
        kind.from_pretrained("distilbert/distilgpt2") if pretrained else gm.seeded(kind(kind.config_class(n_layer=6)))
    )
    return Job(generating(model.eval(), tokens, pad_token_id=0), {"input_ids": tokens_of(5_000, 1, 8)})


def decode(_, tokens=256):
    model = llama(4, 256, 8_000).eval()
    return Job(generating(model, tokens, pad_token_id=0), {"input_ids": tokens_of(8_000, 1, 8)})


def whisper(pretrained, tokens=24):
    kind = transformers.WhisperForConditionalGeneration
    model = kind.from_pretrained("openai/whisper-tiny") if pretrained else gm.seeded(kind(kind.config_class()))
    return Job(generating(model.eval(), tokens), {"input_features": gm.randn(1, 80, 3_000) / 2})


def training(model, loss_of, make_optimizer, clips=False):
    def train(**batches):
        optimizer = make_optimizer(model.parameters())
        for batch in zip(*batches.values(), strict=True):
            loss = loss_of(*batch)
            optimizer.zero_grad()
            loss.backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            yield {"loss": loss}

    return train


def classifying(model, steps, *shape):
    train = training(model, lambda x, y: F.cross_entropy(model(x), y), lambda each: torch.optim.AdamW(each, 1e-4))
    return Job(train, {"x": gm.randn(steps, *shape), "y": tokens_of(10, steps, shape[0])}, trains=True)


def resnet18(_, steps=6):
    import torchvision

    return classifying(gm.seeded(torchvision.models.resnet18(num_classes=10)).train(), steps, 8, 3, 64, 64)


def perceptron(_, steps=50):
    layers = nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 10)
    return classifying(gm.seeded(nn.Sequential(*layers)), steps, 64, 256)


class Denoiser(nn.Module):
    """A U-Net of two levels, with attention between them."""

    def __init__(self, width=64):
        super().__init__()

        def block(before, after, stride=1):
            layers = nn.Conv2d(before, after, 3, stride, 1), nn.GroupNorm(8, after), nn.SiLU()
            return nn.Sequential(*layers, nn.Conv2d(after, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU())

        self.time, self.first, self.down = nn.Linear(1, width), block(3, width), block(width, 2 * width, 2)
        self.attention = nn.MultiheadAttention(2 * width, 4, batch_first=True)
        self.up, self.last = block(3 * width, width), nn.Conv2d(width, 3, 1)

    def forward(self, x, time):
        fine = self.first(x) + self.time(time.view(1, 1))[..., None, None]
        coarse = self.down(fine)
        rows = coarse.flatten(2).mT
        coarse = coarse + self.attention(rows, rows, rows, need_weights=False)[0].mT.reshape(coarse.shape)
        return self.last(self.up(torch.cat([fine, F.interpolate(coarse, scale_factor=2)], 1)))


def yielding_sampler(_, steps=20):
    model = gm.seeded(Denoiser()).eval()

    @torch.no_grad()
    def sample(noise):
        for time in torch.linspace(1, 0, steps, device=noise.device):
            yield (noise := noise - model(noise, time) / steps)

    return Job(sample, {"noise": gm.randn(2, 3, 32, 32)})


def sampler(_, steps=20):
    job = yielding_sampler(_, steps)
    return job._replace(model=lambda noise: list(job.model(noise))[-1])


def decode_128(_, tokens=128):
    model = llama(12, 768).eval().bfloat16()
    return Job(generating(model, tokens, pad_token_id=0), {"input_ids": tokens_of(32_000, 2, 32)})


def pretrain_130m(_, steps=10):
    model = llama(12, 768).train()
    train = training(
        model, lambda ids: model(ids, labels=ids).loss, lambda each: torch.optim.AdamW(each, 3e-4, fused=True), True
    )
    return Job(train, {"ids": tokens_of(32_000, steps, 4, 512)}, "bf16", trains=True)


def context(_, tokens=2_048):
    model = llama(2, 1_024, 1_000).eval().bfloat16()
    return Job(lambda ids: model(ids, logits_to_keep=8, use_cache=False).logits, {"ids": tokens_of(999, 1, tokens)})


_ALL = distilgpt2, decode, whisper, resnet18, sampler, yielding_sampler, perceptron, decode_128, pretrain_130m, context
JOBS = {each.__name__: each for each in _ALL}
ANYWHERE = ["distilgpt2", "decode", "whisper", "resnet18", "sampler"]
ON_A_GPU = ["decode_128", "pretrain_130m", "context:2048", "context:8192", "context:32768"]
