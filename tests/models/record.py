"""Records what `transformers` and `timm` compute on tiny checkpoints. See `tiny.py`."""

import json
import pathlib
import tempfile

import timm
import torch
import transformers
from safetensors.numpy import load_file

from tests.models import tiny

DECODER = {
    "vocab_size": tiny.VOCAB,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "eos_token_id": None,
}
MIXTURE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
SHARED = {"shared_expert_intermediate_size": 14}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
STRETCHED = {"rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0, **STRETCHED}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 20,
}
DECODERS = {
    "Llama": {
        "head_dim": 12,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "pad_token_id": 3,
        "rope_parameters": LLAMA3,
    },
    "Mistral": {
        "sliding_window": 7,
        "hidden_act": "gelu",
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0},
    },
    "Mixtral": {"num_local_experts": 3, "num_hidden_layers": 1},
    "Qwen2": {**WINDOW, "max_window_layers": 1},
    "Qwen2Moe": {**MIXTURE, **SHARED, "decoder_sparse_step": 2},
    "Qwen3": {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", **STRETCHED}},
    "Qwen3Moe": {**MIXTURE, **WINDOW, "head_dim": 8, "mlp_only_layers": [0]},
    "Qwen3Next": {**MIXTURE, **SHARED, **DELTA, "head_dim": 16},
}
VISION = {
    "ResNet": {"embedding_size": 8, "hidden_sizes": [16, 24], "depths": [1, 2]},
    "ViT": {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 20,
        "image_size": 32,
        "patch_size": 8,
    },
}
GPT2 = {"vocab_size": tiny.VOCAB, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64}


def architecture(name):
    """The class in `transformers`, and a tiny config for it."""
    if name in DECODERS:
        head, options = "ForCausalLM", DECODER | DECODERS[name]
    elif name in VISION:
        head, options = "ForImageClassification", {"num_labels": 5, **VISION[name]}
    else:
        head, options = "LMHeadModel", {"bos_token_id": None, "eos_token_id": None, **GPT2}
    config = getattr(transformers, f"{name}Config")(**json.loads(json.dumps(options)))
    return getattr(transformers, name + head), config


def random_checkpoint(name, folder):
    """Saves a model, gives it weights that all matter, and loads it again."""
    kind, config = architecture(name)
    kind(config).save_pretrained(folder)
    shapes = {name: x.shape for name, x in load_file(folder / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())
    tiny.write(folder, config, tiny.weights(shapes))
    return kind.from_pretrained(folder).eval(), {"config": config, "shapes": shapes}


def from_transformers(name, folder):
    model, record = random_checkpoint(name, folder)
    if name in VISION:
        return record, model(torch.tensor(tiny.images()).permute(0, 3, 1, 2)).logits
    ids = torch.tensor(tiny.IDS)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": tiny.NEW_TOKENS}
    record["greedy"] = model.generate(ids, do_sample=False, **options).tolist()
    return record, model(ids).logits


def from_timm(name):
    model = timm.create_model(name, num_classes=5).eval()
    shapes = {name: list(x.shape) for name, x in model.state_dict().items()}
    model.load_state_dict({name: torch.tensor(x) for name, x in tiny.weights(shapes).items()})
    record = {"config": {"architecture": name, "num_classes": 5}, "shapes": shapes}
    # An odd size, at which a pooled shortcut has a partial window.
    return record, model(torch.tensor(tiny.images(37)).permute(0, 3, 1, 2))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, torch.no_grad():
        names = [*DECODERS, "GPT2", *VISION]
        results = {name: from_transformers(name, pathlib.Path(root, name)) for name in names}
        results["resnet10t"] = from_timm("resnet10t")
    lines = [
        f'"{name}": '
        + json.dumps(record | {"logits": tiny.sample(logits).astype(float).round(6).tolist()})
        for name, (record, logits) in results.items()
    ]
    tiny.RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
