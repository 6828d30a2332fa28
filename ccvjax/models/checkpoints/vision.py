"""ResNets and vision transformers, from `timm` and from `transformers`."""

import re
from typing import Any

import jax
import numpy as np

from ccvjax.models.checkpoints.config import ACTIVATIONS, Config
from ccvjax.models.checkpoints.rules import Family, Rule, conv, linear, norm, piece
from ccvjax.models.resnet import ResNet
from ccvjax.models.vit import ViT

# The blocks in each stage, and whether they are bottlenecks.
_DEPTHS = {
    10: ((1, 1, 1, 1), False),
    14: ((1, 1, 1, 1), True),
    18: ((2, 2, 2, 2), False),
    26: ((2, 2, 2, 2), True),
    34: ((3, 4, 6, 3), False),
    50: ((3, 4, 6, 3), True),
    101: ((3, 4, 23, 3), True),
    152: ((3, 8, 36, 3), True),
    200: ((3, 24, 36, 3), True),
}
_STEMS = {"": (64,), "c": (32, 32, 64), "d": (32, 32, 64), "s": (64, 64, 128), "t": (24, 32, 64)}
# Width, depth and heads.
_VIT_SIZES = {
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
}
_TIMM_RESNET = re.compile(
    rf"(?P<wide>wide_)?res(?:net|(?P<grouped>next))(?P<depth>{'|'.join(map(str, _DEPTHS))})"
    r"(?P<stem>[cdst]?)(?(wide)_2)(?(grouped)_(?P<groups>\d+)x(?P<each>\d+)d)"
)
_TIMM_VIT = re.compile(rf"(?:vit|deit)_({'|'.join(_VIT_SIZES)})_patch(\d+)_(\d+)")
_QKV = ("query", "key", "value")


def from_timm(config: Config) -> Family:
    name = config.get("architecture")
    # `pretrained_cfg` says how to prepare images.
    config.skip("num_features", "pretrained_cfg")
    config.require("model_type", "timm_wrapper")
    arguments, usual = config.part("model_args"), config.get("pretrained_cfg", {})
    channels = arguments.get("in_chans", usual.get("input_size", [3])[0])
    classes = arguments.get("num_classes", config.get("num_classes", 1000)) or None
    for options in (config, arguments):
        options.require("global_pool", "avg" if "res" in name else "token")
    if match := _TIMM_RESNET.fullmatch(name):
        return _timm_resnet(match, classes, channels)
    if match := _TIMM_VIT.fullmatch(name):
        model = ViT(classes, *_VIT_SIZES[match[1]], patch=int(match[2]))
        return _timm_vit(model, _image(arguments.get("img_size", int(match[3])), channels))
    raise config.refusal(
        "architecture",
        "From timm, names such as resnet50, resnet50d, wide_resnet50_2, resnext50_32x4d and "
        "vit_base_patch16_224 load.",
    )


def _timm_resnet(name: re.Match[str], classes: int | None, channels: int) -> Family:
    depths, has_bottlenecks = _DEPTHS[int(name["depth"])]
    groups = int(name["groups"] or 1)
    inner = groups * int(name["each"] or (128 if name["wide"] else 64))
    model = ResNet(
        classes,
        depths,
        widths=[(256 if has_bottlenecks else 64) << stage for stage in range(4)],
        bottlenecks=[inner << stage for stage in range(4)] if has_bottlenecks else None,
        groups=groups,
        stem=_STEMS[name["stem"]],
        pooled_shortcuts=name["stem"] in ("d", "t"),
    )

    def unit(part: str) -> Any:
        return lambda x: f"trunk/stage{x[1]}_{x[2]}/unit{int(x[3]) - 1}/{part}"

    # A deep stem and a pooled shortcut are numbered lists of layers.
    block, shortcut = r"layer(\d)\.(\d+)", r"trunk/stage\1_\2/shortcut"
    first = int(model.pooled_shortcuts)
    rules = [
        *conv(r"conv1(?:\.([036]))?", lambda x: f"trunk/stem{int(x[1] or 0) // 3}/conv"),
        *norm(r"conv1\.([14])", lambda x: f"trunk/stem{int(x[1]) // 3}/norm"),
        *norm("bn1", f"trunk/stem{len(model.stem) - 1}/norm"),
        *conv(rf"{block}\.conv(\d)", unit("conv")),
        *norm(rf"{block}\.bn(\d)", unit("norm")),
        *conv(rf"{block}\.downsample\.{first}", f"{shortcut}/conv"),
        *norm(rf"{block}\.downsample\.{first + 1}", f"{shortcut}/norm"),
        *linear("fc", "head"),
    ]
    return Family(model, _image(224, channels), rules)


def _timm_vit(model: ViT, image: Any) -> Family:
    block, ours = r"blocks\.(\d+)", r"trunk/blocks/\1"
    rules = [
        *_vit_embeddings("cls_token", "pos_embed", r"patch_embed\.proj", model, image),
        *norm(rf"{block}\.(norm[12])", rf"{ours}/\2"),
        *linear(rf"{block}\.attn\.proj", f"{ours}/attention/output"),
        *linear(rf"{block}\.mlp\.fc1", f"{ours}/mlp/up"),
        *linear(rf"{block}\.mlp\.fc2", f"{ours}/mlp/down"),
        *norm("norm", "trunk/norm"),
        *linear("head", "head"),
    ]
    for index, name in enumerate(_QKV):
        third = piece([model.width] * 3, index)
        rules += linear(rf"{block}\.attn\.qkv", f"{ours}/attention/{name}", third)
    return Family(model, image, rules)


def _resnet(config: Config) -> Family:
    config.require_architecture("ResNetForImageClassification", "ResNetModel")
    config.require("hidden_act", "relu")
    config.require("downsample_in_first_stage", False)
    config.require("downsample_in_bottleneck", False)
    config.skip("stage_names", "out_features", "out_indices")
    widths = config.get("hidden_sizes", (256, 512, 1024, 2048))
    inner = {"basic": None, "bottleneck": [width // 4 for width in widths]}
    model = ResNet(
        _classes(config),
        config.get("depths", (3, 4, 6, 3)),
        widths,
        config.choice("layer_type", inner, "bottleneck"),
        stem=[config.get("embedding_size", 64)],
    )

    def unit(part: str) -> Any:
        def name(x: re.Match[str]) -> str:
            place = "shortcut" if x[3] is None else f"unit{x[3]}"
            return f"trunk/stage{int(x[1]) + 1}_{x[2]}/{place}/{part}"

        return name

    stem = r"(?:resnet\.)?embedder\.embedder"
    block = r"(?:resnet\.)?encoder\.stages\.(\d+)\.layers\.(\d+)\.(?:shortcut|layer\.(\d))"
    rules = [
        *conv(rf"{stem}\.convolution", "trunk/stem0/conv"),
        *norm(rf"{stem}\.normalization", "trunk/stem0/norm"),
        *conv(rf"{block}\.convolution", unit("conv")),
        *norm(rf"{block}\.normalization", unit("norm")),
        *linear(r"classifier\.1", "head"),
    ]
    return Family(model, _image(224, config.get("num_channels", 3)), rules)


def _vit(config: Config) -> Family:
    config.require_architecture("ViTForImageClassification", "ViTModel")
    config.skip("encoder_stride", "pooler_output_size", "pooler_act")
    model = ViT(
        _classes(config),
        config.get("hidden_size", 768),
        config.get("num_hidden_layers", 12),
        config.get("num_attention_heads", 12),
        config.get("intermediate_size", 3072),
        config.get("patch_size", 16),
        config.choice("hidden_act", ACTIVATIONS, "gelu"),
        config.get("layer_norm_eps", 1e-12),
        config.get("qkv_bias", True),
        config.get("hidden_dropout_prob", 0.0),
        config.get("attention_probs_dropout_prob", 0.0),
    )
    image = _image(config.get("image_size", 224), config.get("num_channels", 3))
    # The second name of each pair is that of transformers 5.
    start = r"(?:vit\.)?embeddings\."
    block, ours = r"(?:vit\.)?(?:encoder\.layer|layers)\.(\d+)", r"trunk/blocks/\1"
    patches = rf"{start}patch_embeddings\.projection"
    rules = [
        *_vit_embeddings(f"{start}cls_token", f"{start}position_embeddings", patches, model, image),
        *norm(rf"{block}\.layernorm_before", f"{ours}/norm1"),
        *norm(rf"{block}\.layernorm_after", f"{ours}/norm2"),
        *linear(rf"{block}\.attention\.(?:output\.dense|o_proj)", f"{ours}/attention/output"),
        *linear(rf"{block}\.(?:intermediate\.dense|mlp\.fc1)", f"{ours}/mlp/up"),
        *linear(rf"{block}\.(?:output\.dense|mlp\.fc2)", f"{ours}/mlp/down"),
        *norm(r"(?:vit\.)?layernorm", "trunk/norm"),
        *linear("classifier", "head"),
        # A head of another kind, so only `classes=` leaves it out.
        *linear(r"(?:vit\.)?pooler\.dense", "head/pooler"),
    ]
    for name in _QKV:
        theirs = rf"{block}\.attention\.(?:attention\.{name}|{name[0]}_proj)"
        rules += linear(theirs, f"{ours}/attention/{name}")
    return Family(model, image, rules)


def _vit_embeddings(token: str, positions: str, patches: str, model: ViT, image: Any) -> list[Rule]:
    grid = (image.shape[1] // model.patch, image.shape[2] // model.patch, -1)
    return [
        Rule(token, "trunk/class_token/value", np.ravel),
        Rule(positions, "trunk/class_position/value", lambda x: x[0, 0]),
        Rule(positions, "trunk/positions/value", lambda x: x[0, 1:].reshape(grid)),
        *conv(patches, "trunk/patches"),
    ]


def _classes(config: Config) -> int | None:
    count = config.get("num_labels", None)
    if any(name.endswith("Model") for name in config.get("architectures", None) or ()):
        return None
    # `transformers` leaves its default of two labels out of the file.
    return len(config.get("id2label", None) or ()) or count or 2


def _image(size: Any, channels: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1, *np.broadcast_to(size, 2).tolist(), channels), np.float32)


FAMILIES = {"resnet": _resnet, "vit": _vit}
