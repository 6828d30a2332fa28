"""GPT-2 and the Llama family, from `transformers`."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from ccvjax.models.checkpoints.config import ACTIVATIONS, Config
from ccvjax.models.checkpoints.rules import Family, Rule, linear, norm, piece
from ccvjax.models.decoder import Decoder, Experts
from ccvjax.models.delta import Delta
from ccvjax.models.gpt2 import GPT2
from ccvjax.models.rotary import SCALINGS, Rotary

_IDS = jax.ShapeDtypeStruct((1, 1), np.int32)
_LAYER, _OURS = r"(?:model\.)?layers\.(\d+)", r"blocks/\1"


def _gpt2(config: Config) -> Family:
    config.require_architecture("GPT2LMHeadModel", "GPT2Model")
    config.require("is_causal", True)
    config.require("scale_attn_weights", True)
    # Our scores are float32 in any case, and the summary belongs to another head.
    config.skip("n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn")
    config.skip(*(f"summary_{x}" for x in ("type", "use_proj", "proj_to_labels", "first_dropout")))
    model = GPT2(
        config.get("vocab_size", 50257),
        config.get("n_embd", 768),
        config.get("n_layer", 12),
        config.get("n_head", 12),
        config.get("n_inner", None),
        config.get("n_positions", 1024),
        config.choice("activation_function", ACTIVATIONS, "gelu_new"),
        config.get("layer_norm_epsilon", 1e-5),
        config.get("tie_word_embeddings", True),
        *(config.get(f"{place}_pdrop", 0.1) for place in ("resid", "embd", "attn")),
    )

    def dense(theirs: str, ours: str, view: Any = np.asarray) -> list[Rule]:
        """GPT-2's weights are [inputs, outputs] already."""
        pairs = (("weight", "kernel"), ("bias", "bias"))
        return [Rule(rf"{block}\.{theirs}\.{a}", f"{_OURS}/{ours}/{b}", view) for a, b in pairs]

    start = r"(?:transformer\.)?"
    block = rf"{start}h\.(\d+)"
    rules = [
        Rule(rf"{start}wte\.weight", "embedding/embedding"),
        Rule(rf"{start}wpe\.weight", "positions/embedding"),
        *norm(rf"{block}\.ln_([12])", rf"{_OURS}/norm\2"),
        *dense(r"attn\.c_proj", "attention/output"),
        *dense(r"mlp\.c_fc", "mlp/up"),
        *dense(r"mlp\.c_proj", "mlp/down"),
        *norm(rf"{start}ln_f", "norm"),
        *linear("lm_head", "head"),
        # Old files hold the causal mask.
        Rule(rf"{block}\.attn\.(?:masked_)?bias", None),
    ]
    for index, name in enumerate(("query", "key", "value")):
        rules += dense(r"attn\.c_attn", f"attention/{name}", piece([model.width] * 3, index))
    return Family(model, _IDS, rules)


def _decoder(name: str, config: Config) -> Family:
    """`name` is the family's in `transformers`' classes, whose defaults these are."""
    config.require_architecture(f"{name}ForCausalLM", f"{name}Model")
    config.require("is_causal", True)
    is_next, depth = name == "Qwen3Next", config.get("num_hidden_layers")
    longest = {"Llama": 2048, "Mistral": 131072, "Mixtral": 131072}.get(name, 32768)
    max_length = config.get("max_position_embeddings", longest)
    has_bias = config.get("attention_bias", False) if name.startswith(("Llama", "Qwen3")) else False
    qwen2_bias = name == "Qwen2" or (name == "Qwen2Moe" and config.get("qkv_bias", True))
    padding_id, vocab_size = config.get("pad_token_id", None), config.get("vocab_size")
    model = Decoder(
        vocab_size,
        config.get("hidden_size"),
        depth,
        config.get("num_attention_heads"),
        config.get("intermediate_size"),
        config.get("num_key_value_heads", None),
        config.get("head_dim", {"Qwen3": 128, "Qwen3Next": 256}.get(name)),
        max_length,
        _rotary(config, name, max_length),
        **_layer_kinds(config, name, depth),
        qk_norm=name.startswith("Qwen3"),
        gated_attention=is_next,
        qkv_bias=has_bias or qwen2_bias,
        output_bias=has_bias,
        mlp_bias=name == "Llama" and config.get("mlp_bias", False),
        attention_dropout=config.get("attention_dropout", 0.0),
        activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
        epsilon=config.get("rms_norm_eps", 1e-5 if name == "Mixtral" else 1e-6),
        experts=_experts(config, name, depth),
        tied_head=config.get("tie_word_embeddings", False),
        padding_id=None if padding_id is None else padding_id % vocab_size,
    )
    return Family(model, _IDS, _decoder_rules(model, is_next))


def _rotary(config: Config, name: str, max_length: int) -> Rotary:
    # Before transformers 5, `rope_scaling` held the scaling alone and the rest lay beside it.
    rope = config.part("rope_scaling" if config.get("rope_scaling", None) else "rope_parameters")
    base = rope.get("rope_theta", config.get("rope_theta", 1e6 if name == "Mixtral" else 1e4))
    fraction = 1.0
    if name == "Qwen3Next":
        fraction = rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 0.25))
    else:
        for options in (config, rope):
            options.require("partial_rotary_factor", 1.0)
    rope.skip("type")
    kinds = {"default": None} | {kind: kind for kind in SCALINGS}
    scaling = rope.choice("rope_type" if "rope_type" in rope else "type", kinds, "default")
    if scaling is None:
        return Rotary(base, fraction)
    rotary = Rotary(base, fraction, "linear", rope.get("factor"))
    if scaling == "linear":
        return rotary
    key = "original_max_position_embeddings"
    trained = config.get(key, rope.get(key, max_length))
    if scaling == "llama3":
        turns, gain = (rope.get("low_freq_factor"), rope.get("high_freq_factor")), 1.0
    else:
        rope.require("truncate", True)
        turns = (rope.get("beta_slow", None) or 1, rope.get("beta_fast", None) or 32)
        gain = rope.get("attention_factor", None) or 1 + 0.1 * math.log(max(rotary.factor, 1))
    changes = {"scaling": scaling, "trained_length": trained, "turns": turns, "gain": gain}
    return dataclasses.replace(rotary, **changes)


def _layer_kinds(config: Config, name: str, depth: int) -> dict[str, Any]:
    """Which layers have a window, or a gated delta block."""
    window, other = None, "sliding_attention"
    marked = list(range(depth))
    if name in ("Mistral", "Mixtral"):
        window = config.get("sliding_window", 4096 if name == "Mistral" else None)
    elif name == "Qwen3Next":
        every, other = config.get("full_attention_interval", 4), "linear_attention"
        marked = [layer for layer in marked if (layer + 1) % every]
    elif name != "Llama":
        size, bound = config.get("sliding_window", 4096), config.get("max_window_layers", 28)
        window = size if config.get("use_sliding_window", False) else None
        if name == "Qwen2Moe":
            config.require("use_sliding_window", False)
        elif name != "Qwen3Moe":
            marked = marked[bound:]
    if window is None and name != "Qwen3Next":
        marked = []

    if listed := config.get("layer_types", None):
        chosen = [layer for layer, kind in enumerate(listed) if kind == other]
        is_free = name == "Qwen3Next" or (name in ("Qwen2", "Qwen3") and window)
        is_known = len(listed) == depth and set(listed) <= {"full_attention", other}
        if not is_known or not (is_free or chosen == marked):
            raise config.refusal("layer_types", f"It does not fit the rest of this {name} config.")
        marked = chosen
    if name != "Qwen3Next":
        return {"window": window, "window_layers": marked} if marked else {}
    sizes = (
        "num_value_heads",
        "key_head_dim",
        "num_key_heads",
        "value_head_dim",
        "conv_kernel_dim",
    )
    return {"delta": Delta(*(config.get(f"linear_{size}") for size in sizes), layers=marked)}  # type: ignore[misc]


def _experts(config: Config, name: str, depth: int) -> Experts | None:
    if name not in ("Mixtral", "Qwen2Moe", "Qwen3Moe", "Qwen3Next"):
        return None
    count = config.get("num_local_experts" if "num_local_experts" in config else "num_experts")
    config.require("num_experts", count)
    top_k, layers = config.get("num_experts_per_tok"), list(range(depth))
    if name == "Mixtral":
        config.require("router_jitter_noise", 0.0)
        hidden, renormalize = config.get("intermediate_size"), True
    else:
        every, dense = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers", None)
        layers = [
            layer for layer in layers if (layer + 1) % every == 0 and layer not in (dense or ())
        ]
        hidden = config.get("moe_intermediate_size")
        renormalize = config.get("norm_topk_prob", name == "Qwen3Next")
    has_shared = name in ("Qwen2Moe", "Qwen3Next")
    shared = config.get("shared_expert_intermediate_size") if has_shared else None
    # Their balance loss is one term over all layers, in which each token counts `top_k` times.
    weight = config.get("router_aux_loss_coef", 0.001) * top_k / max(len(layers), 1)
    weight *= config.get("output_router_logits", False)
    return Experts(count, hidden, top_k, renormalize, shared, weight, layers) if count else None


def _decoder_rules(model: Decoder, is_next: bool) -> list[Rule]:
    def scale(x: np.ndarray) -> np.ndarray:
        # Qwen3-Next stores a norm's scale less one.
        return x.astype(np.float32) + 1 if is_next else x

    attention, ours = rf"{_LAYER}\.self_attn", f"{_OURS}/attention"
    rules = [
        Rule(r"(?:model\.)?embed_tokens\.weight", "embedding/embedding"),
        *norm(rf"{_LAYER}\.input_layernorm", f"{_OURS}/norm1", scale),
        *norm(rf"{_LAYER}\.post_attention_layernorm", f"{_OURS}/norm2", scale),
        *norm(rf"{attention}\.q_norm", f"{ours}/query_norm", scale),
        *norm(rf"{attention}\.k_norm", f"{ours}/key_norm", scale),
        *linear(rf"{attention}\.k_proj", f"{ours}/key"),
        *linear(rf"{attention}\.v_proj", f"{ours}/value"),
        *linear(rf"{attention}\.o_proj", f"{ours}/output"),
        *linear(rf"{_LAYER}\.mlp\.(gate|up|down)_proj", rf"{_OURS}/mlp/\2"),
        *norm(r"(?:model\.)?norm", "norm", scale),
        *linear("lm_head", "head"),
        # Old files hold the frequencies that the config gives.
        Rule(rf"{attention}\.rotary_emb\.inv_freq", None),
    ]
    if model.experts:
        rules += _expert_rules(model.experts)
    if not (is_next and model.delta and model.head_size):
        return rules + linear(rf"{attention}\.q_proj", f"{ours}/query")
    for index, name in enumerate(("query", "gate")):
        half = piece([model.head_size] * 2, index, groups=model.heads)
        rules += linear(rf"{attention}\.q_proj", f"{ours}/{name}", half)
    # The head that drafts further tokens plays no part in the logits.
    return [*rules, *_delta_rules(model.delta), Rule(r"mtp\..*", None)]


def _expert_rules(experts: Experts) -> list[Rule]:
    mixture, ours = rf"{_LAYER}\.(?:mlp|block_sparse_moe)", f"{_OURS}/experts"
    rules = [
        Rule(rf"{mixture}\.gate\.weight", f"{ours}/router", np.transpose),
        *linear(rf"{mixture}\.shared_expert\.(gate|up|down)_proj", rf"{_OURS}/shared/\2"),
        *linear(rf"{mixture}\.shared_expert_gate", f"{_OURS}/shared_gate"),
        Rule(rf"{mixture}\.experts\.down_proj", f"{ours}/down_kernel", np.matrix_transpose),
    ]
    # A file has a tensor for each expert, or else the experts stacked, with gate and up joined.
    for name, in_mixtral in (("gate", "w1"), ("up", "w3"), ("down", "w2")):
        single = rf"{mixture}\.experts\.(\d+)\.(?:{name}_proj|{in_mixtral})\.weight"
        rules.append(Rule(single, rf"{ours}/\2/{name}_kernel", np.transpose))
    for index, name in enumerate(("gate", "up")):
        half = functools.partial(lambda pick, x: pick(x.mT), piece([experts.hidden] * 2, index))
        rules.append(Rule(rf"{mixture}\.experts\.gate_up_proj", f"{ours}/{name}_kernel", half))
    return rules


def _delta_rules(delta: Any) -> list[Rule]:
    """Their two projections hold the parts of one key head after those of another."""
    theirs, ours = rf"{_LAYER}\.linear_attn", f"{_OURS}/delta"
    group = delta.heads // delta.key_heads
    sizes = [delta.key_size] * 2 + [group * delta.value_size] * 2
    pick = functools.partial(piece, groups=delta.key_heads)
    return [
        *linear(rf"{theirs}\.in_proj_qkvz", f"{ours}/qkv", pick(sizes, 0, 1, 2)),
        *linear(rf"{theirs}\.in_proj_qkvz", f"{ours}/gate", pick(sizes, 3)),
        *linear(rf"{theirs}\.in_proj_ba", f"{ours}/beta", pick([group] * 2, 0)),
        *linear(rf"{theirs}\.in_proj_ba", f"{ours}/step", pick([group] * 2, 1)),
        Rule(rf"{theirs}\.conv1d\.weight", f"{ours}/taps", lambda x: x.squeeze(1).T),
        Rule(rf"{theirs}\.A_log", f"{ours}/log_rate"),
        Rule(rf"{theirs}\.dt_bias", f"{ours}/step_bias"),
        *norm(rf"{theirs}\.norm", f"{ours}/norm"),
        *linear(rf"{theirs}\.out_proj", f"{ours}/output"),
    ]


_DECODERS = {
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen2_moe": "Qwen2Moe",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "qwen3_next": "Qwen3Next",
}
FAMILIES = {"gpt2": _gpt2} | {
    kind: functools.partial(_decoder, name) for kind, name in _DECODERS.items()
}
