import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import ccvjax as cx
from ccvjax import models
from tests.models import tiny

DECODERS = ["Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "Qwen3Next"]
INPUTS = dict.fromkeys([*DECODERS, "GPT2"], tiny.IDS) | {
    "ResNet": tiny.images(),
    "ViT": tiny.images(),
    "resnet10t": tiny.images(37),
}


def assert_recorded_logits(name, model, variables):
    logits = jax.jit(model.apply)(variables, INPUTS[name])
    np.testing.assert_allclose(tiny.sample(logits), tiny.recorded(name)["logits"], atol=2e-5)


def parts(name):
    record = tiny.recorded(name)
    return record["config"], tiny.weights(record["shapes"])


def assert_loads_as(name, folder, tmp_path):
    model, variables = models.from_pretrained(folder)
    usual_model, usual = models.from_pretrained(tiny.checkpoint(tmp_path / "usual", name))
    assert model == usual_model
    jax.tree.map(np.testing.assert_array_equal, variables, usual)


@pytest.mark.parametrize("name", INPUTS)
def test_each_family_gives_its_recorded_logits(name, tmp_path):
    assert_recorded_logits(name, *cx.models.from_pretrained(tiny.checkpoint(tmp_path, name)))


@pytest.mark.parametrize("name", ["Mixtral", "ViT"])
def test_blocks_load_stacked(name, tmp_path):
    model, variables = models.from_pretrained(tiny.checkpoint(tmp_path, name), repeat=True)

    (scale,) = cx.get_parameters(variables["params"], "*/block/norm1/scale").values()
    assert scale.shape == (model.depth, model.width)
    assert_recorded_logits(name, model, variables)


def test_a_config_of_transformers_4(tmp_path):
    config, tensors = parts("Llama")
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "torch_dtype": "float32"}
    config["rope_scaling"] = {"type": rope.pop("rope_type"), **rope}
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(6, np.float32)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]

    assert_loads_as("Llama", tiny.write(tmp_path, config, tensors), tmp_path)


def test_experts_that_are_stored_stacked(tmp_path):
    config, tensors = parts("Qwen3Moe")
    gate, up, down = (
        np.stack([tensors.pop(f"model.layers.1.mlp.experts.{i}.{x}_proj.weight") for i in range(3)])
        for x in ("gate", "up", "down")
    )
    tensors["model.layers.1.mlp.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
    tensors["model.layers.1.mlp.experts.down_proj"] = down

    assert_loads_as("Qwen3Moe", tiny.write(tmp_path, config, tensors), tmp_path)


def test_shards_of_bfloat16_load_in_the_type_that_is_asked_for(tmp_path):
    config, tensors = parts("GPT2")
    (tmp_path / "config.json").write_text(json.dumps(config))
    homes = {name: f"part{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for home in set(homes.values()):
        shard = {name: x.astype(jnp.bfloat16) for name, x in tensors.items() if homes[name] == home}
        save_file(shard, tmp_path / home)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    expected = tensors["transformer.h.1.attn.c_attn.weight"][:, 16:32].astype(jnp.bfloat16)

    for options, dtype in (({}, jnp.float32), ({"param_dtype": jnp.bfloat16}, jnp.bfloat16)):
        params = models.from_pretrained(str(tmp_path), **options)[1]["params"]
        assert {x.dtype for x in jax.tree.leaves(params)} == {np.dtype(dtype)}
        np.testing.assert_array_equal(params["blocks"]["1"]["attention"]["key"]["kernel"], expected)


def test_a_new_head_starts_at_zero_on_the_same_trunk(tmp_path):
    folder = tiny.checkpoint(tmp_path, "ResNet")
    old, new, bare = (
        models.from_pretrained(folder, **changes)[1]["params"]
        for changes in ({}, {"classes": 3}, {"classes": None})
    )

    np.testing.assert_array_equal(new["head"]["kernel"], np.zeros((24, 3)))
    jax.tree.map(np.testing.assert_array_equal, new["trunk"], old["trunk"])
    assert list(bare) == ["trunk"]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("Llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "type='dynamic'"),
        ("Llama", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ("Qwen3", {"rope_parameters": {"type": "yarn", "factor": 2, "mscale": 2}}, "mscale=2"),
        ("Qwen2", {"rope_parameters": {"mrope_section": [1, 1]}}, "mrope_section"),
        ("Llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("Llama", {"rope_interleaved": True}, r"ignore=\['rope_interleaved'\]"),
        ("Llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("Llama", {"hidden_act": "relu2"}, "hidden_act='relu2'"),
        ("Llama", {"is_causal": False}, "is_causal"),
        ("Llama", {"architectures": ["LlamaBidirectionalModel"]}, "architectures"),
        ("Llama", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("Llama", {"model_type": "gemma"}, "model_type='gemma'"),
        ("Mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("Qwen3Moe", {"hidden_act": "gelu"}, "activation"),
        ("GPT2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("GPT2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
        ("GPT2", {"add_cross_attention": True}, "add_cross_attention"),
        ("ResNet", {"downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
        ("resnet10t", {"architecture": "seresnet50"}, "seresnet50"),
        ("resnet10t", {"global_pool": "max"}, "global_pool"),
        ("resnet10t", {"model_args": {"act_layer": "silu"}}, "model_args"),
    ],
)
def test_an_option_that_is_not_implemented_is_an_error(name, changes, message, tmp_path):
    folder = tiny.write(tmp_path, tiny.recorded(name)["config"] | changes, {})

    with pytest.raises(ValueError, match=message):
        models.from_pretrained(folder)


def test_an_option_can_be_ignored_by_name(tmp_path):
    folder = tiny.checkpoint(tmp_path, "GPT2", trained_by="someone")

    assert models.from_pretrained(folder, ignore=["trained_by"])[0].width == 16


def test_missing_extra_and_misshapen_tensors_are_all_named(tmp_path):
    config, tensors = parts("Qwen3Moe")
    del tensors["model.norm.weight"], tensors["model.layers.1.mlp.experts.2.up_proj.weight"]
    tensors["model.layers.0.self_attn.sinks"] = np.ones(4, np.float32)
    tensors["model.layers.0.self_attn.v_proj.bias"] = np.ones(16, np.float32)
    tensors["lm_head.weight"] = tensors["lm_head.weight"][1:]

    with pytest.raises(ValueError) as error:
        models.from_pretrained(tiny.write(tmp_path, config, tensors))

    for line in (
        "missing: params/norm/scale",
        "missing: copy [2] of params/blocks/1/experts/up_kernel",
        "extra: model.layers.0.self_attn.sinks",
        "extra: blocks/0/attention/value/bias",
        "wrong shape: params/head/kernel",
    ):
        assert line in str(error.value)


def test_a_tied_head_that_differs_is_an_error(tmp_path):
    config, tensors = parts("GPT2")
    tensors["lm_head.weight"] = -tensors["transformer.wte.weight"]
    folder = tiny.write(tmp_path, config, tensors)

    with pytest.raises(ValueError, match="tied_head=False"):
        models.from_pretrained(folder)
    params = models.from_pretrained(folder, tied_head=False)[1]["params"]
    np.testing.assert_array_equal(params["head"]["kernel"], tensors["lm_head.weight"].T)


def test_a_pickle_is_never_read(tmp_path):
    folder = tiny.checkpoint(tmp_path, "GPT2")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")

    with pytest.raises(FileNotFoundError, match="never read"):
        models.from_pretrained(folder)
    with pytest.raises(FileNotFoundError, match="is no folder"):
        models.from_pretrained(folder / "pytorch_model.bin")
    with pytest.raises(TypeError, match="no field 'classes'"):
        models.from_pretrained(folder, classes=3)
