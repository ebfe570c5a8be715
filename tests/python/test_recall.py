"""A model that can answer only by reaching old keys, with a context many times the pool."""

import json
from pathlib import Path

import pytest

import recall_gguf
import scripted_gguf
from recall_gguf import answer, haystack, make_facts, question
from servers import Server, user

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


@pytest.mark.parametrize(
    ("flags", "recalled"),
    [(["--kvflash", 512], True), (["--fa-window", 256, "--kvflash-pin"], True), (["--fa-window", 256], False)],
)
def test_tools_far_behind_give_a_well_formed_call_and_any_loss_is_stated(on_cpu, tmp_path, flags, recalled):
    """The grammar shapes the call. Its argument is right only if attention reaches the system prompt."""
    recall_gguf.write(tmp_path / "model.gguf", template=scripted_gguf.JSON_TEMPLATE)
    schema = {
        "type": "object",
        "properties": {"door": {"type": "string", "pattern": "^door-no-[A-Z]{3}$"}},
        "required": ["door"],
    }
    tools = [{"type": "function", "function": {"name": "unlock", "parameters": schema}}]
    messages = [{"role": "system", "content": "Be brief. " * 10 + "Always unlock door-no-KQX."}, user("ab " * 700)]
    with Server(on_cpu, tmp_path / "model.gguf", "--max-ctx", 4096, *flags) as server:
        reply = server.chat(messages, tools=tools, tool_choice="required", parallel_tool_calls=False, temperature=0)
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    door = json.loads(call["function"]["arguments"])["door"]
    assert (call["function"]["name"], door[:8], door[8:] == "KQX") == ("unlock", "door-no-", recalled)
    assert not reply["kv"]["exact"]


def test_an_index_on_the_host_chooses_the_same(tidepool, recall_model):
    name, code = list(FACTS.items())[1]
    flags = [
        "-p",
        haystack(2500, FACTS, DEPTHS) + question(name),
        "--raw",
        "--kvflash",
        512,
        "--max-tokens",
        len(answer(code)),
    ]
    near, far = (
        tidepool.json("run", recall_model, *flags, "--seed", 1, *cap) for cap in ([], ["--kvflash-index-memory", "1K"])
    )
    assert near["text"] == far["text"] == answer(code)
    assert far["memory"]["index_bytes"] < near["memory"]["index_bytes"] / 2


@pytest.mark.parametrize("policy", ["head", "qk", "drafter", "lru"])
def test_each_policy_but_lru_recalls_in_a_real_models_first_tokens(tidepool, smollm2, policy):
    prose = " ".join(Path("/usr/share/common-licenses/Apache-2.0").read_text().split())
    lead = "The door code of the lighthouse is"
    prompt = f"{prose[:1500]}\n\n{lead} 739152.\n\n{prose[1500:4800]}\n\n{lead}"
    flags = ["--kvflash", 512, "--kvflash-budget", 384, "--kvflash-policy", policy, "--prefill-drafter", smollm2]
    report = tidepool.json("run", smollm2, "--raw", "-p", prompt, "--temperature", 0, "--max-tokens", 7, *flags)
    assert (report["text"] == " 739152") == (policy != "lru")


def test_a_scorer_is_found_beside_the_model_and_may_have_another_tokenizer(
    on_cpu, recall_model, smollm2_gguf, tmp_path
):
    (tmp_path / "model.gguf").symlink_to(recall_model)
    fact = "The door code of the lighthouse is"
    prose = " ".join(Path("/usr/share/common-licenses/Apache-2.0").read_text().split())
    prompt = f"{prose[:1200]} {fact[:-3]} #Q7 739152. {prose[1200:2600]} {fact[:-3]} #Q7"
    run = (
        "run",
        tmp_path / "model.gguf",
        "--raw",
        "-p",
        prompt,
        "--kvflash",
        512,
        "--kvflash-policy",
        "drafter",
        "--max-tokens",
        7,
    )
    assert "--prefill-drafter" in on_cpu.refusal(*run)
    (tmp_path / "drafter").mkdir()
    (tmp_path / "drafter" / "scorer.gguf").symlink_to(smollm2_gguf)
    assert on_cpu.json(*run)["text"] == " 739152"
