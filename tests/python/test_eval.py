"""tidepool eval on a real model, at the shortest length that it takes; and what tidepool bench times."""

import random
from xml.etree import ElementTree

import pytest

SHORT = ("--lengths", "1K", "--tasks", "needle", "--scored-tokens", 32)


def test_a_policy_that_forgets_scores_worse_than_one_that_recalls(tidepool, smollm2, tmp_path):
    def evaluate(policy, *flags):
        recall = ("--kvflash", 512, "--kvflash-budget", 256, "--kvflash-dense", 256, "--kvflash-policy", policy)
        return tidepool.json("eval", smollm2, *SHORT, *recall, *flags)

    head, lru = evaluate("head", "--plot", tmp_path / "plot.svg"), evaluate("lru", "--ask-all", "--no-noise")
    needles = head["tasks"]["needle"]
    assert needles["cases"] == 10
    assert needles["solved_by_full_attention"] == lru["tasks"]["needle"]["solved_by_full_attention"] >= 4
    assert needles["score_interval"][0] <= needles["score"] <= needles["score_interval"][1]
    assert lru["retrieval"]["score"] < head["retrieval"]["score"]
    assert lru["retrieval"]["gained"] <= needles["cases"] - needles["solved_by_full_attention"]
    assert 0 < head["noise"]["kl"] < head["kl"] < lru["kl"] and "noise" not in lru
    assert 0.5 < head["top1_agreement"] <= 1
    assert "Policy head" in "".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())


def test_quoting_needs_the_old_text_however_many_questions_run_at_once(on_cpu, recall_model, tmp_path):
    dice = random.Random(1)
    lines = (" ".join(f"{dice.getrandbits(48):x}" for _ in range(4)) for _ in range(100))
    (tmp_path / "code").write_text("\n".join(lines))
    work = ("--lengths", "3K", "--tasks", "quote", "--code", tmp_path / "code", "--no-noise")
    recall = ("--scored-tokens", 16, "--kvflash-budget", 256, "--kvflash-dense", 512, "--budgets", 512)
    others = ("--compare=--parallel 1", "--compare=--kvflash-policy lru")
    report = on_cpu.json("eval", recall_model, *work, *recall, "--parallel", 10, *others)
    alone, lru = report["comparisons"]
    assert report["tasks"]["quote"]["solved_by_full_attention"] == report["tasks"]["quote"]["cases"] >= 9
    assert report["tasks"]["quote"]["solved"] > lru["tasks"]["quote"]["solved"]
    assert report["retrieval"]["cases"] == 0
    assert [trial["budget_tokens"] for trial in alone["budgets"]] == [256, 512]
    assert [trial["differences"] for trial in alone["budgets"]] == [trial["differences"] for trial in report["budgets"]]


def test_exact_attention_in_f16_costs_nothing(tidepool, recall_model):
    types = ("--cache-type-k", "f16", "--cache-type-v", "f16", "--parallel", 2)
    report = tidepool.json("eval", recall_model, *SHORT, "--kvflash", 512, "--kvflash-policy", "exact", *types)
    assert report["kl"] < 1e-3 if tidepool.on_gpu else report["kl"] == 0
    assert report["top1_agreement"] == 1


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--tasks", "needle,hay"), "follow_up"),
        (("--lengths", "100"), "--lengths"),
        (("--lengths", "8K", "--max-ctx", "4K"), "--max-ctx"),
        (("--plot", "/nowhere/plot.svg"), "--plot"),
        (("--quiet", "-f", "-"), "-f"),
    ],
)
def test_bad_settings_are_refused_before_the_run(tidepool, recall_model, flags, named):
    result = tidepool.call("eval", recall_model, *flags, input="Too short.")
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1 and named in result.stderr


def test_bench_keeps_within_a_given_length_and_leaves_the_disk_alone(tidepool, recall_model, tmp_path):
    work = ("--depth", "0,500", "--prompt", 8, "--decode", 8, "--kv-cache-dir", tmp_path)
    report = tidepool.json("bench", recall_model, *work, "--max-ctx", 508)
    assert all(at["prefill_tok_s"] > 0 and at["decode_tok_s"] > 0 for at in report["depths"])
    assert not any(tmp_path.iterdir())
    assert "--max-ctx" in tidepool.call("bench", recall_model, *work, "--max-ctx", 507).stderr


def test_bench_times_every_round_at_full_width(tidepool, recall_model):
    work = ("--depth", "0,512", "--prompt", 0, "--decode", 6, "--draft", "lookup", "--draft-max", 31)
    assert [at["tokens_per_step"] for at in tidepool.json("bench", recall_model, *work)["depths"]] == [32, 32]
