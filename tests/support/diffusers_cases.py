"""Schedulers and pipelines of diffusers with small configs, as a user would declare them. GAIN plants a fault."""

import os

import diffusers
import numpy as np
import PIL.Image
import torch
from torch import nn

import gm

SCHEDULERS = [
    *("DDPM", "DDIM", "PNDM", "EulerDiscrete", "EulerAncestralDiscrete", "HeunDiscrete", "DPMSolverMultistep"),
    *("UniPCMultistep", "KDPM2AncestralDiscrete", "LCM"),
]
BLOCKS = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 4}


def faulty(module):
    gain = float(os.environ.get("GAIN", 1))
    module.register_forward_hook(lambda _, __, output: output * gain)
    return module


def generator():
    return torch.Generator().manual_seed(0)


def quiet(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def unet(**config):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    model = gm.seeded(diffusers.UNet2DModel(sample_size=16, **blocks, **BLOCKS, **config)).eval()
    faulty(model.conv_out)
    return model


def latent_parts():
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    model = diffusers.UNet2DConditionModel(
        16, cross_attention_dim=8, attention_head_dim=2, mid_block_type=None, **blocks, **BLOCKS
    )
    faulty(model.conv_out)
    return {
        "unet": gm.seeded(model).eval(),
        "vae": gm.seeded(diffusers.AutoencoderKL(**BLOCKS)).eval(),
        "scheduler": diffusers.EulerAncestralDiscreteScheduler(steps_offset=1),
        "requires_safety_checker": False,
        **dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor")),
    }


def prompt():
    embeddings = {"prompt_embeds": gm.randn(1, 4, 8), "negative_prompt_embeds": gm.randn(1, 4, 8)}
    return {**embeddings, "num_inference_steps": 2, "generator": generator()}


@gm.case(params={"name": SCHEDULERS})
def loop(name):
    scheduler, net = getattr(diffusers, f"{name}Scheduler")(), faulty(gm.seeded(nn.Conv2d(3, 3, 3, padding=1)))
    draws = name in ("DDPM", "EulerAncestralDiscrete", "KDPM2AncestralDiscrete", "LCM")

    def sample(x, generator):
        scheduler.set_timesteps(10)
        x = x * scheduler.init_noise_sigma
        for t in scheduler.timesteps:
            noise = net(scheduler.scale_model_input(x, t)).tanh()
            x = scheduler.step(noise, t, x, **({"generator": generator} if draws else {})).prev_sample
        return x

    return sample, (gm.randn(2, 3, 8, 8), generator())


@gm.case
def ddpm():
    pipeline = diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler())
    return quiet(pipeline), {"num_inference_steps": 3, "generator": generator()}


@gm.case
def consistency():
    pipeline = diffusers.ConsistencyModelPipeline(unet(), diffusers.CMStochasticIterativeScheduler())
    return quiet(pipeline), {"num_inference_steps": 2, "generator": generator()}


@gm.case
def text_to_image():
    return quiet(diffusers.StableDiffusionPipeline(**latent_parts())), prompt()


@gm.case
def image_to_image():
    image = PIL.Image.fromarray((gm.rand(16, 16, 3) * 255).numpy().astype(np.uint8))
    return quiet(diffusers.StableDiffusionImg2ImgPipeline(**latent_parts())), {
        "image": image,
        **prompt(),
        "strength": 1.0,
    }
