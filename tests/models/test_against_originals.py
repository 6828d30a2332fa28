"""Compares with `timm` and `transformers` themselves. Run with `pytest -m download`."""

import importlib
import types

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import save_file

from ccvjax import models
from tests.models import tiny

pytestmark = pytest.mark.download


@pytest.fixture(scope="module")
def peer():
    """Imported late, so that the other tests are collected without these packages."""
    names = ("timm", "torch", "transformers", "tests.models.record")
    return types.SimpleNamespace(**{x.split(".")[-1]: importlib.import_module(x) for x in names})


def assert_same_logits(source, x, theirs):
    model, variables = models.from_pretrained(source)
    ours = jax.jit(model.apply)(variables, x)
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-3, rtol=0)
    return model, variables


def test_timms_resnet18(peer):
    name, x = "timm/resnet18.a1_in1k", tiny.images(224)
    theirs = peer.timm.create_model(f"hf-hub:{name}", pretrained=True).eval()

    assert_same_logits(name, x, theirs(peer.torch.tensor(x).permute(0, 3, 1, 2)))


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_the_classifiers_of_transformers(peer, name):
    theirs = peer.transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    x = tiny.images(224)

    assert_same_logits(name, x, theirs(peer.torch.tensor(x).permute(0, 3, 1, 2)).logits)


@pytest.mark.parametrize("name", ["resnext50d_32x4d", "vit_tiny_patch16_224"])
def test_other_architectures_of_timm(peer, name, tmp_path):
    theirs = peer.timm.create_model(name, num_classes=7).eval()
    weights = tiny.weights({name: x.shape for name, x in theirs.state_dict().items()})
    theirs.load_state_dict({name: peer.torch.tensor(x) for name, x in weights.items()})
    peer.timm.models._hub.save_for_hf(theirs, tmp_path, safe_serialization=True)
    x = tiny.images(224 if "vit" in name else 64)

    assert_same_logits(tmp_path, x, theirs(peer.torch.tensor(x).permute(0, 3, 1, 2)))


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_language_models_give_the_same_logits_and_greedy_tokens(peer, name):
    theirs = peer.transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").eval()
    tokenizer = peer.transformers.AutoTokenizer.from_pretrained(name)
    prompts = tokenizer(["The three largest cities of Europe are", "Once upon"])["input_ids"]
    ids = [peer.torch.tensor([prompt]) for prompt in prompts]

    model, variables = assert_same_logits(name, np.array(prompts[:1]), theirs(ids[0]).logits)
    texts = models.generate(model, variables, prompts, 40, stop_token=tokenizer.eos_token_id)

    expected = [theirs.generate(x, max_new_tokens=40, do_sample=False)[0].tolist() for x in ids]
    assert [text.tolist() for text in texts] == expected


@pytest.mark.parametrize("name", ["Qwen3Moe", "Qwen3Next", "Llama"])
def test_logits_and_gradients_of_tiny_decoders(peer, name, tmp_path):
    theirs, _ = peer.record.random_checkpoint(name, tmp_path / "before")
    ids = np.random.default_rng(0).integers(0, tiny.VOCAB, (2, 45))
    result = theirs(peer.torch.tensor(ids), labels=peer.torch.tensor(ids))
    model, variables = assert_same_logits(tmp_path / "before", ids, result.logits)
    # One step of size 1 brings their gradients into our layout. It is saved in their own form, with
    # the experts stacked.
    result.loss.backward()
    peer.torch.optim.SGD(theirs.parameters(), lr=1).step()
    theirs.config.save_pretrained(tmp_path / "after")
    stepped = {name: x.detach().numpy() for name, x in theirs.named_parameters()}
    save_file(stepped, tmp_path / "after" / "model.safetensors")

    def loss(variables):
        logits = model.apply(variables, ids)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

    def compare(path, ours, before, after):
        expected = np.asarray(before) - np.asarray(after)
        tolerance = 1e-3 * abs(expected).max() + 2e-7
        np.testing.assert_allclose(ours, expected, atol=tolerance, rtol=0, err_msg=str(path))

    after = models.from_pretrained(tmp_path / "after")[1]
    jax.tree.map_with_path(compare, jax.jit(jax.grad(loss))(variables), variables, after)
