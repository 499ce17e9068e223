"""Architectures of timm, cut down to one or two narrow blocks a stage."""

import dataclasses
import functools
import importlib

import timm

import gm

from .architecture import Architecture

_CLASSES = 24
_ONES = (1, 1, 1, 1)
_WIDTHS = (16, 32, 48, 64)
_HEADS = (1, 2, 2, 4)


def _images(size):
    return {"x": gm.randn(2, 3, size, size, seed=1)}


def _named(name, size=32, **options):
    return lambda: (timm.create_model(name, num_classes=_CLASSES, **options), _images(size))


def _sized(name, size=32, **options):
    """A model that must be told its images' size."""
    return _named(name, size, img_size=size, **options)


def _direct(path, size=32, **options):
    """A class of timm.models, for those whose named variants cannot be made smaller."""

    def make():
        module, _, name = path.partition(".")
        return getattr(_module(module), name)(num_classes=_CLASSES, **options), _images(size)

    return make


def _configured(path, variant, shrink, size=32, **options):
    """A class of timm.models that takes a config, with a smaller copy of a named variant's."""

    def make():
        module = _module(path.partition(".")[0])
        return _direct(path, size, cfg=shrink(module.model_cfgs[variant]), **options)()

    return make


def _module(name):
    return importlib.import_module(f"timm.models.{name}")


def _vit(name, **options):
    return _sized(name, **{"patch_size": 8, "embed_dim": 64, "depth": 2, "num_heads": 4, **options})


def _resnet(name, **options):
    return _named(name, **{"layers": _ONES, "channels": (16, 16, 32, 32), **options})


def _mobile(blocks, act, **options):
    """`blocks` is in timm's notation, one block a stage."""

    def make():
        stages = _module("_efficientnet_builder").decode_arch_def([[block] for block in blocks.split()])
        layer = timm.layers.get_act_layer(act)
        return _direct(
            "efficientnet.EfficientNet", block_args=stages, stem_size=16, num_features=64, act_layer=layer, **options
        )()

    return make


def _byob(module, variant, size=32, widths=(64, 64, 128, 128)):
    def make():
        config = _module(module).model_cfgs[variant]

        def shrink(stage, width):
            if isinstance(stage, (tuple, list)):
                return tuple(shrink(block, width) for block in stage[-2:])
            return dataclasses.replace(stage, d=1, c=width)

        blocks = tuple(shrink(stage, width) for stage, width in zip(config.blocks, widths, strict=False))
        features = config.num_features and 64
        small = dataclasses.replace(config, blocks=blocks, stem_chs=32, width_factor=1.0, num_features=features)
        return _direct("byobnet.ByobNet", size, cfg=small, img_size=size)()

    return make


def _mixer(block, **options):
    def make():
        layers = {name: getattr(timm.layers, layer) for name, layer in options.items()}
        sizes = {"img_size": 32, "patch_size": 8, "num_blocks": 2, "embed_dim": 64}
        mixing = getattr(_module("mlp_mixer"), block)
        return _direct("mlp_mixer.MlpMixer", block_layer=mixing, mlp_ratio=4, **sizes, **layers)()

    return make


def _metaformer(*mixers):
    def make():
        kinds = [getattr(_module("metaformer"), mixer) for mixer in mixers]
        norms = [timm.layers.LayerNorm if mixer == "Attention" else timm.layers.LayerNorm2d for mixer in mixers]
        sizes = {"depths": _ONES, "dims": (32, 32, 64, 64)}
        return _direct("metaformer.MetaFormer", 64, token_mixers=kinds, norm_layers=norms, **sizes)()

    return make


def _replace(**fields):
    return functools.partial(dataclasses.replace, **fields)


def _small_csp(config):
    stages = dataclasses.replace(config.stages, depth=(1, 1, 1), out_chs=(32, 48, 64))
    return dataclasses.replace(config, stages=stages)


def _maxxvit(variant, **fields):
    shrink = _replace(embed_dim=(32, 64), depths=(1, 1), stem_width=16, head_hidden_size=None, **fields)
    return _configured("maxxvit.MaxxVit", variant, shrink, 64, img_size=64)


def _nfnet(variant):
    shrink = _replace(depths=(1, 1, 1), channels=(64, 128, 128), stem_chs=32, num_features=64, group_size=16)
    return _configured("nfnet.NormFreeNet", variant, shrink)


_CONVOLUTIONAL = {
    "resnet": _resnet("resnet18"),
    "resnet_d": _resnet("resnet50d"),
    "resnext": _resnet("resnext50_32x4d", cardinality=4, base_width=16),
    "seresnet": _resnet("seresnet50"),
    "ecaresnet": _resnet("ecaresnet26t"),
    "resnetblur": _resnet("resnetblur18", size=64),
    "resnet_groupnorm": _resnet("resnet50_gn", channels=(32, 32, 32, 32)),
    "res2net": _resnet("res2net50_26w_4s", base_width=32),
    "resnest": _resnet("resnest14d"),
    "sknet": _resnet("skresnet18", channels=(32, 32, 64, 64)),
    "resnetv2": _named("resnetv2_50", layers=_ONES, channels=(32, 64, 64, 128)),
    "resnetv2_evonorm": _named("resnetv2_50d_evos", layers=(1, 1), channels=(128, 128)),
    "resnetv2_frn": _named("resnetv2_50d_frn", layers=(1, 1), channels=(64, 128)),
    "densenet": _named("densenet121", growth_rate=8, block_config=(2, 2, 2)),
    "dpn": _named("dpn68", k_r=16, groups=4, k_sec=_ONES, inc_sec=(8, 8, 8, 8)),
    "dla": _direct("dla.DLA", 32, levels=(1, 1, 1, 1, 1, 1), channels=(8, 16, 16, 32, 32, 64)),
    "tresnet": _named("tresnet_m", 64, layers=_ONES, width_factor=0.25),
    "regnet_y": _configured("regnet.RegNet", "regnety_002", _replace(depth=4, w0=16, wa=16.0, wm=1.6)),
    "regnet_z": _configured("regnet.RegNet", "regnetz_005", _replace(depth=4, wa=16.0, wm=1.6, num_features=64)),
    "nfnet": _nfnet("dm_nfnet_f0"),
    "nf_resnet": _nfnet("nf_ecaresnet26"),
    "cspresnet": _configured("cspnet.CspNet", "cspresnet50", _small_csp),
    "cs3darknet": _configured("cspnet.CspNet", "cs3darknet_focus_m", _small_csp),
    "repvgg": _byob("byobnet", "repvgg_a2"),
    "gernet": _byob("byobnet", "gernet_s"),
    "gcresnet": _byob("byobnet", "gcresnet33ts"),
    "mobileone": _byob("byobnet", "mobileone_s1"),
    "xception": _direct(
        "xception_aligned.XceptionAligned",
        block_cfg=[{"in_chs": 64, "out_chs": 32, "stride": 2}, {"in_chs": 32, "out_chs": 64, "stride": 2}],
    ),
    "convnext": _named("convnext_tiny", depths=_ONES, dims=_WIDTHS),
    "convnextv2": _named("convnextv2_atto", depths=_ONES, dims=_WIDTHS),
    "convmixer": _direct("convmixer.ConvMixer", dim=48, depth=2, kernel_size=5, patch_size=4),
    "inception_next": _named("inception_next_tiny", depths=_ONES, dims=_WIDTHS),
    "focalnet": _direct("focalnet.FocalNet", embed_dim=16, depths=(1, 1, 1)),
    "mambaout": _named("mambaout_femto", depths=_ONES, dims=_WIDTHS),
    "poolformer": _metaformer("Pooling", "Pooling", "Pooling", "Pooling"),
}
_MOBILE = {
    "efficientnet": _mobile("ds_r1_k3_s1_e1_c16_se0.25 ir_r2_k3_s2_e6_c24_se0.25 ir_r1_k5_s2_e6_c40_se0.25", "silu"),
    "efficientnetv2": _mobile("cn_r1_k3_s1_e1_c16_skip er_r2_k3_s2_e4_c24 ir_r1_k3_s2_e4_c32_se0.25", "silu"),
    "tf_efficientnet_lite": _mobile(
        "ds_r1_k3_s1_e1_c16 ir_r2_k5_s2_e6_c24 ir_r1_k3_s2_e6_c32", "relu6", pad_type="same"
    ),
    "mixnet": _mobile("ds_r1_k3_s1_e1_c16 ir_r2_k3.5.7_a1.1_p1.1_s2_e6_c24_se0.5_nsw", "relu"),
    "condconv": _mobile("ds_r1_k3_s1_e1_c16 ir_r2_k3_s2_e4_c24_se0.25_cc4", "silu"),
    "mobilenetv1": _mobile("dsa_r1_k3_s1_c32 dsa_r2_k3_s2_c48 dsa_r1_k3_s2_c64", "relu6"),
    "mobilenetv3": _named("mobilenetv3_small_050", 64),
    "mobilenetv4": _mobile("er_r1_k3_s2_e4_c24 uir_r2_a3_k5_s2_e4_c32 mqa_r1_k3_h4_s1_d16_c32 cn_r1_k1_s1_c48", "relu"),
    "lcnet": _named("lcnet_035", 64),
    "ghostnet": _direct(
        "ghostnet.GhostNet",
        cfgs=[[[3, 16, 16, 0, 1]], [[3, 48, 24, 0, 2]], [[5, 72, 40, 0.25, 2], [5, 80, 40, 0.25, 1]]],
    ),
    "repghost": _direct(
        "repghost.RepGhostNet",
        cfgs=[[[3, 8, 16, 0, 1]], [[3, 24, 24, 0, 2]], [[5, 36, 40, 0.25, 2], [5, 60, 40, 0.25, 1]]],
    ),
    "rexnet": _direct("rexnet.RexNet", 64, width_mult=0.25, depth_mult=0.2),
    "repvit": _named("repvit_m0_9", embed_dim=(16, 32, 48), depth=(1, 2, 1)),
    "fasternet": _named("fasternet_t0", embed_dim=16, depths=_ONES),
    "starnet": _named("starnet_s1", base_dim=8, depths=_ONES),
}
_TRANSFORMERS = {
    "vit": _vit("vit_tiny_patch16_224"),
    "vit_siglip": _vit("vit_base_patch16_siglip_224"),
    "vit_dinov2_swiglu": _vit("vit_giant_patch14_reg4_dinov2", mlp_ratio=4),
    "vit_parallel": _vit("vit_base_patch16_xp_224"),
    "vit_relpos": _vit("vit_relpos_small_patch16_224"),
    "vit_sam": _vit("samvit_base_patch16", global_attn_indexes=[1], window_size=2, neck_chans=32),
    "deit_distilled": _vit("deit_tiny_distilled_patch16_224"),
    "beit": _vit("beit_base_patch16_224"),
    "eva02": _vit("eva02_tiny_patch14_224", mlp_ratio=3),
    "cait": _vit("cait_xxs24_224"),
    "xcit": _vit("xcit_nano_12_p8_224"),
    "convit": _vit("convit_tiny", embed_dim=16, local_up_to_layer=1),
    "tnt": _direct("tnt.TNT", img_size=32, patch_size=8, embed_dim=48, inner_dim=16, depth=2, num_heads_outer=4),
    "pit": _sized("pit_ti_224", patch_size=8, stride=4, base_dims=[16] * 3, depth=[1] * 3, heads=[1, 2, 4]),
    "crossvit": _sized(
        "crossvit_tiny_240", img_scale=(1.0, 1.0), patch_size=[4, 8], embed_dim=[24, 48], depth=[[1, 1, 0]]
    ),
    "swin": _sized("swin_tiny_patch4_window7_224", window_size=4, embed_dim=24, depths=(2, 1), num_heads=(2, 4)),
    "swinv2": _sized("swinv2_tiny_window8_256", window_size=4, embed_dim=24, depths=(2, 1), num_heads=(2, 4)),
    "swinv2_cr": _sized("swinv2_cr_tiny_224", 64, window_size=4, embed_dim=24, depths=(2, 1), num_heads=(2, 4)),
    "pvt_v2": _named("pvt_v2_b0", 64, depths=_ONES, embed_dims=_WIDTHS, num_heads=_HEADS),
    "twins": _sized("twins_svt_small", 64, embed_dims=_WIDTHS, num_heads=_HEADS, depths=(2, 1, 1, 1), wss=[4] * 4),
    "nest": _direct("nest.Nest", img_size=32, num_levels=2, embed_dims=(32, 64), num_heads=(2, 4), depths=(1, 1)),
    "hiera": _named("hiera_tiny_224", 64, img_size=(64, 64), embed_dim=16, stages=_ONES),
    "mvitv2": _configured(
        "mvitv2.MultiScaleVit",
        "mvitv2_tiny",
        _replace(depths=(1, 1), embed_dim=(24, 48), num_heads=(1, 2)),
        img_size=(32, 32),
    ),
    "mlp_mixer": _mixer("MixerBlock"),
    "resmlp": _mixer("ResBlock"),
    "gmlp": _mixer("SpatialGatingBlock", mlp_layer="GatedMlp"),
}
_HYBRIDS = {
    "botnet": _byob("byoanet", "botnet26t", 64),
    "halonet": _byob("byoanet", "halonet26t", 128),
    "lambda_resnet": _byob("byoanet", "lambda_resnet26t", 64, widths=(64, 64, 128)),
    "mobilevit": _named("mobilevit_xxs", 64),
    "mobilevitv2": _named("mobilevitv2_050", 64),
    "coatnet": _maxxvit("coatnet_nano_rw", block_type=("C", "T")),
    "maxvit": _maxxvit("maxvit_pico_rw"),
    "caformer": _metaformer("SepConv", "SepConv", "Attention", "Attention"),
    "coat": _sized("coat_lite_tiny", embed_dims=[16, 32, 32, 64], serial_depths=_ONES, mlp_ratios=[2] * 4),
    "davit": _named("davit_tiny", depths=(1, 1), embed_dims=(32, 64), num_heads=(2, 4)),
    "edgenext": _named("edgenext_xx_small", 64, depths=(1, 2, 1, 1), dims=_WIDTHS),
    "efficientformer": _named("efficientformer_l1", 224, depths=_ONES, embed_dims=(8, 8, 16, 32)),
    "efficientformer_v2": _sized("efficientformerv2_s0", 64, depths=_ONES, embed_dims=_WIDTHS, num_vit=1, mlp_ratios=2),
    "efficientvit_mit": _named(
        "efficientvit_b0", 64, widths=(8, 16, 16, 32, 32), depths=(1, 1, 1, 1, 1), head_widths=(64, 64)
    ),
    "efficientvit_msra": _sized(
        "efficientvit_m0",
        64,
        embed_dim=[32],
        key_dim=[8],
        depth=[2],
        num_heads=[2],
        window_size=[4],
        down_ops=[("", 1)],
    ),
    "levit": _sized("levit_128s", 64, embed_dim=(32, 64), num_heads=(2, 4), depth=(1, 1)),
    "fastvit": _named("fastvit_sa12", 64, layers=_ONES, embed_dims=(16, 32, 32, 64)),
    "gcvit": _direct(
        "gcvit.GlobalContextVit", 64, img_size=64, embed_dim=16, depths=(2, 1), num_heads=(1, 2), window_ratio=(16, 8)
    ),
    "tiny_vit": _named(
        "tiny_vit_5m_224", 64, embed_dims=_WIDTHS, depths=_ONES, num_heads=_HEADS, window_sizes=[4, 4, 4, 2]
    ),
    "visformer": _sized("visformer_tiny", 64, init_channels=8, embed_dim=48, depth=(1, 1, 1)),
    "volo": _direct(
        "volo.VOLO", layers=_ONES, img_size=32, stem_hidden_dim=16, embed_dims=(32, 64, 64, 64), num_heads=(2, 4, 4, 4)
    ),
    "sequencer": _named(
        "sequencer2d_s",
        28,
        layers=[1, 1],
        patch_sizes=[7, 2],
        embed_dims=[32, 48],
        hidden_sizes=[8, 16],
        mlp_ratios=[2, 2],
    ),
    "swiftformer": _named("swiftformer_xs", 64, layers=[2, 1, 1, 1], embed_dims=_WIDTHS),
    "shvit": _named(
        "shvit_s1", 64, embed_dim=(32, 48), depth=(1, 1), partial_dim=(8, 16), qk_dim=(8, 8), types=("i", "s")
    ),
}
_FAMILIES = {"convolutional": _CONVOLUTIONAL, "mobile": _MOBILE, "image transformer": _TRANSFORMERS, "hybrid": _HYBRIDS}
ARCHITECTURES = [
    Architecture(f"timm_{name}", family, make) for family, models in _FAMILIES.items() for name, make in models.items()
]
