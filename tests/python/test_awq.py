"""AWQ checkpoints, packed here as the format is published, against transformers on the weights that they stand for."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from measures import kl_divergence
from tiny_models import TOKENS, reference_logits

CONFIG = {"quant_method": "awq", "version": "GEMM", "bits": 4, "zero_point": True}


def pack(codes):
    """Rows of 4-bit codes as rows of words."""
    eights = codes.reshape(len(codes), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].astype(np.uint32)
    return torch.from_numpy(
        np.ascontiguousarray((eights << np.arange(0, 32, 4, np.uint32)).sum(-1, np.uint32)).view(np.int32)
    )


def quantise(weight, group):
    """The three tensors, and the weight that they give."""
    groups = weight.T.reshape(-1, group, len(weight))
    low, high = groups.min(1, keepdims=True), groups.max(1, keepdims=True)
    scales = ((high - low) / 15).astype(np.float16)
    zeros = np.round(-low / scales).clip(0, 15)
    codes = (np.round(groups / scales) + zeros).clip(0, 15)
    stored = {
        "qweight": pack(codes.reshape(weight.T.shape)),
        "qzeros": pack(zeros[:, 0]),
        "scales": torch.from_numpy(np.ascontiguousarray(scales[:, 0])),
    }
    return stored, torch.from_numpy(((codes - zeros) * scales).reshape(weight.T.shape).T)


def write_awq(source, folder, group):
    shutil.copytree(source.folder, folder)
    tensors, model = load_file(folder / "model.safetensors"), copy.deepcopy(source.model)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        stored, model.get_parameter(name).data = quantise(tensors.pop(name).float().numpy(), group)
        tensors |= {name.replace("weight", suffix): tensor for suffix, tensor in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": CONFIG | {"group_size": group}}))
    return model


def test_the_packing_is_the_published_one():
    assert pack(np.arange(8)[None]).item() == 0x75316420


@pytest.mark.parametrize(("name", "group"), [("qwen2", 128), ("phi3", 64)])
def test_logits(tidepool, tiny_model, name, group, tmp_path):
    source = tiny_model(name)
    reference = reference_logits(write_awq(source, tmp_path / "awq", group), TOKENS)
    logits = tidepool.logits(tmp_path / "awq", TOKENS, 170)
    assert "AWQ" in tidepool.json("inspect", tmp_path / "awq")["tensor_types"]
    # Rounding the inputs to 8 bits adds 1/256 of the variance that rounding the weights to 4 bits did.
    assert kl_divergence(logits, reference).mean() < kl_divergence(source.logits, reference).mean() / 100


def test_cached_text_belongs_to_its_own_weights(on_cpu, tiny_model, tmp_path):
    for group in (64, 128):
        write_awq(tiny_model("qwen2"), tmp_path / str(group), group)
    flags = ("--raw", "-p", "tide " * 60, "--max-tokens", 1, "--kv-cache-dir", tmp_path / "cache")
    hits = [on_cpu.json("run", tmp_path / group, *flags)["cached_tokens"] > 0 for group in ("64", "128", "64")]
    assert hits == [False, False, True]


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("qzeros", lambda tensor: None, "is missing"),
        ("scales", lambda tensor: tensor.float(), "wrong type"),
        ("scales", lambda tensor: tensor[:1].clone(), "do not fit together"),
    ],
)
def test_a_broken_layer_is_named(on_cpu, tiny_model, suffix, change, message, tmp_path):
    write_awq(tiny_model("qwen2"), tmp_path / "awq", 128)
    path, name = tmp_path / "awq/model.safetensors", f"model.layers.1.mlp.up_proj.{suffix}"
    tensors = load_file(path)
    tensors[name] = change(tensors[name])
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, path)
    error = on_cpu.refusal("inspect", path.parent)
    assert message in error
    assert "layers.1.mlp.up_proj" in error
