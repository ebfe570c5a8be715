"""Each kind of model with each feature of the engine. On the CPU none of these may change a bit of the reply."""

import pytest

from servers import Server, cached

FAMILIES = ["qwen3", "qwen35-ratio2", "mistral-window", "mixtral", "granitemoe", "qwen3moe", "qwen35moe"]
PROMPT = "The tide came in, and the tide went out. " * 17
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
    for policy in ("head", "qk", "lru"):
        assert run("--kvflash", 512, "--kvflash-policy", policy)["tokens"][0] == plain["tokens"][0], policy

    with Server(on_cpu, folder, "--kv-cache-dir", tmp_path) as server:
        batch = server.json("/v1/completions", {"prompt": [PROMPT[::-1], PROMPT], "seed": 3, "max_tokens": 24})
    assert batch["choices"][1]["text"] == plain["text"]
    restarted = run("--kv-cache-dir", tmp_path)
    assert restarted["tokens"] == plain["tokens"]
    assert restarted["cached_tokens"] > cached(batch)
