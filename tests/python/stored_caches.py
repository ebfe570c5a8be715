"""Disk caches as releases wrote them, and the tiny models that they belong to.

    PYTHONPATH=tools python tests/python/stored_caches.py PROGRAM DEVICE FOLDER

adds those of a release's program to a folder of tests/fixtures. A cache is named after its model's weights, so these
must never change.
"""

import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np

import gguf_file

HIDDEN = HEAD = 64
DELTA_HEAD = 128
TOKENIZER = gguf_file.byte_tokenizer("{{ messages[0].content }}")
VOCABULARY = gguf_file.vocabulary_size(TOKENIZER)
KEYS = {
    "block_count": 2,
    "context_length": 1024,
    "embedding_length": HIDDEN,
    "feed_forward_length": HIDDEN,
    "attention.head_count": 1,
    "attention.key_length": HEAD,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e4,
}
SQUARE, VECTOR = (HIDDEN, HIDDEN), (HIDDEN,)
ENDS = {"token_embd.weight": (VOCABULARY, HIDDEN), "output.weight": (VOCABULARY, HIDDEN), "output_norm.weight": VECTOR}


def weights(*names, shape):
    return {f"{name}.weight": shape for name in names}


BLOCK = weights("ffn_gate", "ffn_up", "ffn_down", shape=SQUARE)
BLOCK |= weights("attn_norm", "post_attention_norm", shape=VECTOR)
PLAIN = BLOCK | weights("attn_q", "attn_k", "attn_v", "attn_output", shape=SQUARE)
NORMED = PLAIN | weights("attn_q_norm", "attn_k_norm", shape=VECTOR)
GEMMA = NORMED | weights("ffn_norm", "post_ffw_norm", shape=VECTOR)
DELTA = BLOCK | weights("ssm_alpha", "ssm_beta", shape=(2, HIDDEN))
DELTA |= {"attn_qkv.weight": (4 * DELTA_HEAD, HIDDEN), "attn_gate.weight": (2 * DELTA_HEAD, HIDDEN)}
DELTA |= {"ssm_conv1d.weight": (4 * DELTA_HEAD, 4), "ssm_dt.bias": (2,), "ssm_a": (2,)}
DELTA |= {"ssm_norm.weight": (DELTA_HEAD,), "ssm_out.weight": (HIDDEN, 2 * DELTA_HEAD)}
HYBRID_KEYS = {"full_attention_interval": 2, "rope.dimension_count": 16, "ssm.conv_kernel": 4}
HYBRID_KEYS |= {"ssm.state_size": DELTA_HEAD, "ssm.group_count": 1, "ssm.time_step_rank": 2}
DFLASH_ENDS = {"dflash.fc.weight": (HIDDEN, 2 * HIDDEN), "dflash.hidden_norm.weight": VECTOR}
DFLASH_KEYS = {"dflash.block_size": 4, "dflash.mask_token_id": 200, "dflash.target_layer_ids": [0, 1]}

# Each has an architecture, its keys, its layers, and its other tensors.
MODELS = {
    "plain": ("llama", {}, [PLAIN, PLAIN], ENDS),
    "hybrid": ("qwen35", HYBRID_KEYS, [DELTA, NORMED | {"attn_q.weight": (2 * HEAD, HIDDEN)}], ENDS),
    "sliding": ("gemma3", {"attention.sliding_window": 80, "attention.sliding_window_pattern": 2}, [GEMMA] * 2, ENDS),
    "small": ("qwen3", {}, [NORMED], ENDS),
    "dflash": ("dflash-draft", DFLASH_KEYS, [NORMED], DFLASH_ENDS | {"output_norm.weight": VECTOR}),
}
DRAFTERS = {"plain": "small", "hybrid": "dflash", "sliding": "small"}
CASES = [(model, setting) for model in DRAFTERS for setting in ("unpaged", "paged", "drafted")]


def values(name, shape):
    """Multiples of 1/256, which every format holds. Unlike a Generator's, RandomState's stream is frozen."""
    noise = np.random.RandomState(zlib.crc32(name.encode())).randint(-64, 65, shape) / 256
    if name.endswith("ssm_a"):
        return np.full(shape, -1 / 256)
    if name == "output.weight":
        noise[256:] = 0  # so that no reply ends
    return noise + 1 if "norm" in name else 4 * noise if name.endswith("attn_output.weight") else noise


def write_model(name, folder):
    architecture, keys, layers, shapes = MODELS[name]
    shapes = shapes | {f"blk.{i}.{part}": shape for i, layer in enumerate(layers) for part, shape in layer.items()}
    meta = {f"{architecture}.{key}": value for key, value in (KEYS | keys | {"block_count": len(layers)}).items()}
    path = folder / f"{name}.gguf"
    arrays = {tensor: values(tensor, shape) for tensor, shape in shapes.items()}
    gguf_file.save(path, {"general.architecture": architecture} | meta | TOKENIZER, arrays)
    return path


def text(setting):
    """A token is a byte. Only the paged text is longer than the pool."""
    return " ".join(str(i * i) for i in range(200))[: 590 if setting == "paged" else 270]


def arguments(model, setting, folder):
    """Those of `run`, after writing the models into the folder."""
    flags = {"unpaged": [], "paged": ["--kvflash", 512], "drafted": ["--draft", write_model(DRAFTERS[model], folder)]}
    return [write_model(model, folder), "--raw", "--temperature", 0, *flags[setting]]


def cache_of(fixtures, device, model, setting):
    return fixtures / device.partition(":")[0] / f"{model}-{setting}"


def main(program, device, fixtures):
    with tempfile.TemporaryDirectory() as folder:
        for model, setting in CASES:
            words = [program, "run", *arguments(model, setting, Path(folder)), "-p", text(setting), "--max-tokens", 0]
            words += ["--device", device, "--kv-cache-dir", cache_of(Path(fixtures), device, model, setting)]
            subprocess.run([str(word) for word in words], stdin=subprocess.DEVNULL, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
