"""A model that can answer only by reaching old keys, with a context many times the pool."""

import pytest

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
