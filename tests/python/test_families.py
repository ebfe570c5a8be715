"""Each kind of model with each feature of the engine. On the CPU none of these may change a bit of the reply."""

import bisect
import json
import os

import numpy as np
import pytest

import synth_gguf
from measures import relative_error
from programs import Tidepool
from servers import Server, cached
from test_logits import GPU_TOLERANCE
from tiny_models import reference_logits

FAMILIES = ["qwen3", "qwen35-ratio2", "mistral-window", "mixtral", "granitemoe", "qwen3moe", "qwen35moe"]
FAMILIES += ["gemma2", "gemma4", "gemma4-moe", "gemma4-shared-kv", "laguna", "phi2"]
PROMPT = "The tide came in, and the tide went out. " * 17
RECALL = ("--kvflash-dense", 256, "--kvflash-budget", 384)
FEATURES = {
    "short steps": ("--step-tokens", 37, "--threads", 1),
    "paging": ("--kvflash", 512, "--kvflash-policy", "exact"),
    "speculation": ("--draft", "lookup", "--draft-fixed"),
    "sparse prefill of everything": (
        "--kvflash-prefill",
        "sparse",
        "--prefill-alpha",
        0,
        "--kvflash-dense",
        256,
        "--kvflash-policy",
        "exact",
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_features_change_speed_only(on_cpu, tiny_model, name, tmp_path):
    folder = tiny_model(name).folder

    def run(*flags):
        return on_cpu.json("run", folder, "--raw", "-p", PROMPT, "--seed", 3, "--max-tokens", 24, *flags)

    plain = run()
    assert len(set(plain["tokens"])) > 3
    for feature, flags in FEATURES.items():
        assert run(*flags)["tokens"] == plain["tokens"], feature
    recalled = run(*RECALL, "--kvflash", 512)
    assert not recalled["kv"]["exact"] and recalled["kv"]["pages_in"] > 0
    for feature in ("short steps", "speculation"):
        assert run(*RECALL, "--kvflash", 768, *FEATURES[feature])["tokens"] == recalled["tokens"], feature

    with Server(on_cpu, folder, "--kv-cache-dir", tmp_path) as server:
        batch = server.json("/v1/completions", {"prompt": [PROMPT[::-1], PROMPT], "seed": 3, "max_tokens": 24})
    assert batch["choices"][1]["text"] == plain["text"]
    restarted = run("--kv-cache-dir", tmp_path)
    assert restarted["tokens"] == plain["tokens"]
    assert restarted["cached_tokens"] > cached(batch)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "mistral-window"])  # which never looks far back
def test_the_default_policy_follows_full_attention_through_a_reply(tidepool, tiny_model, name):
    model = tiny_model(name)
    tokens, prompt = np.random.default_rng(1).integers(0, 256, 760), 700
    full = reference_logits(model.model, tokens)[prompt:]

    def error(*flags):
        return np.median(relative_error(tidepool.logits(model.folder, tokens, prompt, *flags)[prompt:], full))

    # Random weights spread their attention, so leaving pages out shows, and leaving few out shows less.
    exact, most, few = (error("--kvflash", 768, "--kvflash-dense", 256, "--kvflash-budget", n) for n in (768, 672, 256))
    assert exact < GPU_TOLERANCE < most < few / 3


@pytest.mark.parametrize("name", ["qwen35-ratio2", "gemma4-shared-kv", "laguna"])
def test_placement_changes_speed_only(on_cpu, tiny_model, name, tmp_path):
    folder = tiny_model(name).folder
    split = ("--target-devices", "cpu,cpu", "--target-layer-split", "9,1")
    paged = ("--kvflash", 512, "--kv-cache-dir", tmp_path)

    def run(*flags):
        return on_cpu.json("run", folder, "--raw", "-p", PROMPT, "--seed", 3, "--max-tokens", 24, *flags)

    assert len(on_cpu.json("inspect", folder, *split)["parts"]) == 2
    assert run(*split, "--draft", folder, "--draft-fixed")["tokens"] == run()["tokens"]
    whole, parted, again = run(*paged), run(*paged, *split), run(*paged, *split)
    assert whole["tokens"] == parted["tokens"] == again["tokens"]
    assert again["cached_tokens"] > parted["cached_tokens"] == 0


@pytest.mark.parametrize(
    "flags", [("--target-devices", "GPU,cpu"), ("--target-devices", "GPU,GPU"), ("--draft-device", "cpu")], ids=" ".join
)
def test_a_cuda_device_beside_another(on_cpu, gpu, recall_model, flags):
    prompt = "The password is 7f3a91c2. " + "The tide came in. " * 200 + "The password is "
    placement = [word.replace("GPU", gpu) for word in flags]
    settings = ("--raw", "--max-tokens", 8, "--temperature", 0, "--kvflash", 512, "--max-ctx", 4096, "--device", gpu)
    reply = on_cpu.json("run", recall_model, "-p", prompt, "--draft", recall_model, *settings, *placement)
    assert reply["text"] == "7f3a91c2"


def test_a_model_larger_than_its_cuda_device(build_dir, gpu, tmp_path):
    tidepool = Tidepool(build_dir, gpu)
    shape = synth_gguf.Shape("qwen35moe", 4, 1024, 256, 4, 2, 256, 4096, 4096, delta_v_heads=16, experts=64)
    model = tmp_path / "model.gguf"
    synth_gguf.write(model, list(synth_gguf.tensors(shape, "q4_k_m")), synth_gguf.metadata("small", shape), skew=0.8)
    common = ("--step-tokens", 256, "--max-ctx", 1024)
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}

    def run(*flags):
        words = ("run", model, "--raw", "-p", PROMPT, "--seed", 3, "--max-tokens", 24, "--json", *common, *flags)
        result = tidepool.call(*words, env=environment)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["tokens"], result.stderr

    def offload(mebibytes):
        result = tidepool.call("inspect", model, *common, "--gpu-memory", f"{mebibytes}M", "--json")
        return json.loads(result.stdout)["offload"] if result.returncode == 0 else {"expert_slots": 1}

    cap = bisect.bisect(range(2048), False, key=lambda size: not 0 < offload(size)["expert_slots"] < 24)
    assert 24 <= offload(cap)["expert_slots"] < 32
    resident, _ = run()
    assert run("--keep-first-k", 0, "--keep-last-k", 0)[0] == resident
    assert not (tmp_path / "tidepool").exists()
    assert run("--gpu-memory", f"{cap}M")[0] == resident
    [profile] = (tmp_path / "tidepool" / "routing").iterdir()
    learned = sum(json.loads(profile.read_text())["heat"][0])
    assert run("--gpu-memory", f"{cap}M")[0] == resident
    assert sum(json.loads(profile.read_text())["heat"][0]) > 1.9 * learned > 0

    profile.write_text("{")
    tokens, log = run("--gpu-memory", f"{cap}M")
    assert tokens == resident
    assert "routing profile" in log
