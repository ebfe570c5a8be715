"""A model that can answer only by reaching old keys, with a context many times the pool."""

import pytest

import recall_gguf
from recall_gguf import answer, haystack, make_facts, question

DEPTHS = [0, 0.25, 0.75, 1]
FACTS = make_facts(len(DEPTHS))


@pytest.fixture
def ask(tidepool, recall_model, tmp_path):
    context, pool = (262_000, 4096) if tidepool.on_gpu else (16_384, 1024)

    def run(policy, depth):
        """The report of a run, and the right answer."""
        name = list(FACTS)[DEPTHS.index(depth)]
        prompt, expected = haystack(context, FACTS, DEPTHS) + question(name), answer(FACTS[name])
        (tmp_path / "prompt.txt").write_text(prompt)
        settings = ["--kvflash", pool, "--kvflash-policy", policy, "--temperature", 0, "--max-tokens", len(expected)]
        report = tidepool.json("run", recall_model, "--raw", "-f", tmp_path / "prompt.txt", *settings)
        assert report["prompt_tokens"] == len(prompt)
        assert (report["kv"]["policy"], report["kv"]["pool_tokens"]) == (policy, pool)
        assert report["kv"]["exact"] == (policy == "exact")
        return report, expected

    return run


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("policy", ["head", "exact"])
def test_facts_return_from_every_depth(ask, policy, depth):
    report, expected = ask(policy, depth)
    assert report["text"] == expected
    if policy == "head" and 0 < depth < 1:
        assert report["kv"]["pages_in"] > 0


def test_lru_keeps_a_new_fact(ask):
    report, expected = ask("lru", 1)
    assert report["text"] == expected


def test_lru_loses_an_old_fact(ask):
    report, expected = ask("lru", 0.25)
    # The first byte comes from the prefill, which is exact.
    assert report["text"][:1] == expected[0] and report["text"] != expected


def test_a_large_key_bias_does_not_blind_the_index(tidepool, tmp_path, monkeypatch):
    """Qwen2 has such biases. No query has this dimension, so true attention is as it was."""

    def biased_match(model, rng, match=recall_gguf.match):
        match(model, rng)
        model["blk.2.attn_k.bias"][15] = 100

    monkeypatch.setattr(recall_gguf, "match", biased_match)
    recall_gguf.write(tmp_path / "biased.gguf")
    for name, code in FACTS.items():
        prompt, expected = haystack(2500, FACTS, DEPTHS) + question(name), answer(code)
        settings = ["--kvflash", 512, "--temperature", 0, "--max-tokens", len(expected)]
        assert tidepool.json("run", tmp_path / "biased.gguf", "--raw", "-p", prompt, *settings)["text"] == expected


@pytest.mark.parametrize("pin", [False, True])
def test_a_pinned_system_prompt_outlasts_a_window(tidepool, recall_model, pin):
    name, code = next(iter(FACTS.items()))
    system = haystack(600, {name: code}, [0.7])
    settings = ["--fa-window", 256, "--temperature", 0, "--max-tokens", len(answer(code)), *["--kvflash-pin"] * pin]
    report = tidepool.json("run", recall_model, "--system", system, "-p", "ab " * 400 + question(name), *settings)
    assert (report["text"] == answer(code)) == pin
    assert (report["kv"]["budget_tokens"], report["kv"]["exact"]) == (320, False)
