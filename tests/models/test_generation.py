import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ccvjax as cx
from ccvjax import models
from ccvjax.models import generation
from ccvjax.models.sampling import Sampler
from tests.models import tiny

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return models.from_pretrained(tiny.checkpoint(tmp_path_factory.mktemp("gpt2"), "GPT2"))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tiny.checkpoint(tmp_path_factory.mktemp("hybrid"), "Qwen3Next")
    return models.from_pretrained(folder, window=9)


def assert_each_token_is_the_likeliest(model, variables, prompts, texts):
    ids = np.stack([np.pad(text, (0, max(map(len, texts)) - len(text))) for text in texts])
    likeliest = jax.jit(model.apply)(variables, ids).argmax(-1).tolist()
    for prompt, text, best in zip(prompts, texts, likeliest, strict=True):
        assert text.tolist() == [*prompt, *best[len(prompt) - 1 : len(text) - 1]]


def test_greedy_tokens_are_those_of_transformers(gpt2):
    texts = models.generate(*gpt2, tiny.IDS, max_new_tokens=tiny.NEW_TOKENS)

    assert texts.tolist() == tiny.recorded("GPT2")["greedy"]


def test_ragged_prompts_continue_as_if_alone_across_chunks_and_stretches(hybrid):
    prompts = [np.resize(tiny.IDS, 35).tolist(), [7]]
    model = hybrid[0].clone(max_length=None)

    texts = models.generate(model, hybrid[1], prompts, max_new_tokens=36)

    assert [len(text) for text in texts] == [71, 37]
    assert_each_token_is_the_likeliest(model, hybrid[1], prompts, texts)


def test_stacked_blocks_have_a_cache_each(tmp_path):
    model, variables = models.from_pretrained(tiny.checkpoint(tmp_path, "Llama"), repeat=True)

    text = models.generate(model, variables, tiny.IDS[0], tiny.NEW_TOKENS)

    assert text.tolist() == tiny.recorded("Llama")["greedy"][0]


def test_a_stop_token_ends_its_own_row(gpt2):
    def draw(prompts, **options):
        return models.generate(*gpt2, prompts, 12, temperature=5, key=KEY, **options)

    free = draw(tiny.IDS).tolist()
    stops = [free[0][21], free[1][25]]
    ends = [next(i for i in range(19, 31) if row[i] in stops) + 1 for row in free]
    expected = [row[:end] for row, end in zip(free, ends, strict=True)]

    assert ends[0] != ends[1]
    assert [x.tolist() for x in draw(tiny.IDS.tolist(), stop_token=stops)] == expected
    assert draw(tiny.IDS, stop_token=stops).tolist() == [
        row + row[-1:] * (max(ends) - len(row)) for row in expected
    ]


def test_a_mask_hides_padding_on_either_side(gpt2):
    padded, mask = np.array([[-1, 5, 6], [7, 8, 99]]), [[0, 1, 1], [1, 1, 0]]

    texts = models.generate(*gpt2, padded, 4, mask=mask)

    alone = models.generate(*gpt2, [[5, 6], [7, 8]], 4)
    assert texts.tolist() == [[*x, *y[2:]] for x, y in zip(padded, alone, strict=True)]


def test_lengths_and_settings_share_their_executables(gpt2):
    models.generate(*gpt2, tiny.IDS, 2)
    before = generation._read._cache_size(), generation._stretch._cache_size()

    drawn = [
        models.generate(*gpt2, tiny.IDS[:, :3], 61, top_p=0.99, key=key).tolist()
        for key in (KEY, jax.random.PRNGKey(0), jax.random.key(1))
    ]
    models.generate(*gpt2, [[1], [2] * 30], 3, top_k=3, temperature=0.5, key=KEY, stop_token=[1, 2])

    assert (generation._read._cache_size(), generation._stretch._cache_size()) == before
    assert drawn[0] == drawn[1] != drawn[2]
    assert models.generate(*gpt2, tiny.IDS, 0).tolist() == tiny.IDS.tolist()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (None, None, None, [0, 1, 0, 0]),
        (1, None, None, [1, 4, 2, 3]),
        (0.5, None, None, [1, 16, 4, 9]),
        (None, 3, None, [0, 4, 2, 3]),
        (None, 9, None, [1, 4, 2, 3]),
        (None, None, 0.65, [0, 4, 0, 3]),
        (None, None, 0.75, [0, 4, 2, 3]),
        (None, None, 1e-6, [0, 1, 0, 0]),
        # Of the top three, the first two hold 7/9.
        (None, 3, 0.75, [0, 4, 0, 3]),
        (0, 3, 0.75, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_these_weights(temperature, top_k, top_p, weights):
    logits = np.tile(np.log([1, 4, 2, 3]) - 1, (20_000, 1))

    tokens = jax.jit(Sampler.pick)(Sampler.checked(temperature, top_k, top_p, KEY), logits, 0)

    shares = np.bincount(tokens, minlength=4) / len(tokens)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.012)
    assert (shares == 0).tolist() == [weight == 0 for weight in weights]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([1, 40], {}, "token id 40 is out of range"),
        ([[1], [-1]], {}, "token id -1 is out of range"),
        (np.array([2**32 + 1]), {}, "out of range"),
        ([1.0], {}, "must be an integer"),
        ("Hello", {}, "needs token ids"),
        ([[1], []], {}, "at least one token"),
        ([], {}, "at least one token"),
        (np.ones((1, 1, 1), int), {}, r"at least one token, got int64\[1, 1, 1\]"),
        ([1] * 60, {"max_new_tokens": 5}, "64 positions"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"stop_token": 40}, "stop token 40"),
        ([1], {"mask": [1, 1]}, "mask"),
        ([1], {"top_k": 2}, "needs a key"),
        ([1], {"top_k": 0}, "top_k"),
        ([1], {"top_p": 1.5}, "top_p"),
        ([1], {"temperature": -1}, "temperature"),
    ],
)
def test_bad_input_is_named(gpt2, prompts, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        models.generate(*gpt2, prompts, **options)


def test_nan_never_becomes_a_token(gpt2):
    model, variables = gpt2
    table = variables["params"]["positions"]["embedding"].at[21].set(jnp.nan)
    params = cx.set_parameters(variables["params"], {"positions/embedding": table})

    with pytest.raises(FloatingPointError, match="NaN"):
        models.generate(model, {"params": params}, tiny.IDS, 6)
