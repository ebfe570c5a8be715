"""Logits against transformers in f32, through prefill steps and then decoding, with keys and values in f16."""

import pytest
import tokenizers
import torch
import transformers

import gguf_converter
from measures import PASSAGE, kl_divergence, relative_error
from tiny_models import IN_GGUF, RECIPES, TOKENS, reference_logits

# Bounds on relative_error, at the worst token. Rounding to a format with unit roundoff u disturbs a vector by about
# 0.4 u of its length, n such roundings add up to 0.4 u sqrt(n), and the worst token has up to three times the typical
# error. The CPU rounds only what attention reads, to f16 (u = 2^-11, n about 10). The GPU also rounds both operands of
# each product to f16 (n about 80).
CPU_TOLERANCE = 4 * 2**-11
GPU_TOLERANCE = 11 * 2**-11

PROMPT = 170
STEPS = ("--step-tokens", 128)


def tolerance(tidepool):
    return GPU_TOLERANCE if tidepool.on_gpu else CPU_TOLERANCE


@pytest.mark.parametrize(
    ("name", "layout"), [*((name, "folder") for name in RECIPES), *((name, "gguf") for name in IN_GGUF)]
)
def test_random_checkpoint(tidepool, tiny_model, name, layout):
    model = tiny_model(name)
    logits = tidepool.logits(getattr(model, layout), TOKENS, PROMPT, *STEPS)
    assert relative_error(logits, model.logits).max() < tolerance(tidepool)


@pytest.fixture(scope="module")
def smollm2_reference(smollm2):
    tokens = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(PASSAGE).ids
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    return tokens, reference_logits(model, tokens)


@pytest.mark.parametrize("layout", ["smollm2", "smollm2_gguf"])
def test_real_checkpoint(tidepool, smollm2_reference, layout, request):
    tokens, reference = smollm2_reference
    logits = tidepool.logits(request.getfixturevalue(layout), tokens, len(tokens) - 24)
    # Thirty layers round ten times as often as the random checkpoints do.
    assert relative_error(logits, reference).max() < 10**0.5 * tolerance(tidepool)
    assert kl_divergence(logits, reference).mean() < 1e-3


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("llama3-biases", "interleave_halves"),
        ("llama3-biases", "slow_llama3"),
        ("qwen35-ratio2", "tile_value_heads"),
        ("qwen35-ratio2", "add_one"),
        ("qwen35-ratio2", "decay_rates"),
    ],
)
def test_a_forgotten_conversion_would_show(on_cpu, tiny_model, name, step, monkeypatch, tmp_path):
    model = tiny_model(name)
    monkeypatch.setattr(gguf_converter, step, lambda values, config: values)
    wrong = gguf_converter.convert(model.folder, tmp_path / "wrong.gguf")
    logits = on_cpu.logits(wrong, TOKENS, PROMPT)
    assert relative_error(logits, model.logits).max() > 3 * GPU_TOLERANCE


@pytest.mark.parametrize("name", ["llama3-biases", "qwen3", "qwen35-ratio2"])
def test_any_misread_norm_or_bias_would_show(tiny_model, name):
    model = tiny_model(name)
    for key, vector in model.model.named_parameters():
        if vector.ndim == 1:
            vector.data = vector.data.flip(0)
            logits = reference_logits(model.model, TOKENS[:64])
            vector.data = vector.data.flip(0)
            assert relative_error(logits, model.logits[:64]).max() > GPU_TOLERANCE, key
