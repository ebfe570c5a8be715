"""Prompt compression. Where the choice of passages plays no part, the scorer is the tiny recall model."""

import json
from pathlib import Path

import numpy as np
import pytest

from programs import Tidepool
from servers import HELLO, WEATHER, cached, uncached, user

PROSE = " ".join(Path("/usr/share/common-licenses/Apache-2.0").read_text().split())
FACT = "The door code of the lighthouse is 739152."
QUESTION = "What is the door code of the lighthouse?"
GAP = "\n[...]\n"


def document(size, fact=FACT):
    middle = PROSE.index(". ", size // 2) + 2
    return f"{PROSE[:middle]}{fact} {PROSE[middle:size]}"


def asking(size=4200):
    """A message of up to 4,000 bytes would count as all question."""
    return f"{document(size)}\n\n{QUESTION}"


@pytest.fixture(scope="module")
def server(scripted_server, recall_model):
    flags = ("--prefill-compression", "auto", "--prefill-threshold", 5000, "--prefill-keep-ratio", 0.2)
    return scripted_server(HELLO, *flags, "--prefill-drafter", recall_model, "--max-ctx", 6144)


def test_a_real_model_answers_from_what_a_real_scorer_keeps(tidepool, smollm2):
    flags = ("--prefill-compression", "always", "--prefill-keep-ratio", 0.2, "--prefill-drafter", smollm2)
    report = tidepool.json("run", smollm2, "-p", asking(7000), "--temperature", 0, "--max-tokens", 24, *flags)
    counts = report["compression"]
    assert "739152" in report["text"]
    assert 0.2 <= counts["kept_tokens"] / counts["original_tokens"] < 0.3
    assert report["prompt_tokens"] < counts["original_tokens"] / 3
    assert not report["kv"]["exact"]


def test_a_question_that_ends_in_a_full_width_mark_goes_before_an_opening(on_cpu, smollm2):
    message = "What does the licence say about patents and trademarks?\n\n" + asking(10000).replace(
        "?", "\N{FULLWIDTH QUESTION MARK}"
    )
    assert FACT in on_cpu.call("compress", smollm2, "-p", message, "--prefill-drafter", smollm2).stdout


def test_keeping_everything_is_exact(tidepool, recall_model):
    run = ("run", recall_model, "-p", asking(), "--seed", 1, "--max-tokens", 8)
    whole = tidepool.json(*run)
    kept = tidepool.json(
        *run, "--prefill-compression=always", "--prefill-keep-ratio=1", "--prefill-drafter", recall_model
    )
    assert (kept["tokens"], kept["prompt_tokens"]) == (whole["tokens"], whole["prompt_tokens"])
    assert kept["kv"]["exact"] and kept["compression"] is None


def test_compress_prints_whole_structure_and_whole_characters(on_cpu, scripted_model, recall_model, tmp_path):
    system = "Be brief. " * 200
    text = "".join(f"第{i}の潮だまり🦑" for i in range(200))
    (tmp_path / "text").write_text(text)
    question = "Which pool?\n\nName only one."
    flags = ("-f", tmp_path / "text", "-p", question, "--system", system, "--prefill-drafter", recall_model)
    printed = on_cpu.call("compress", scripted_model(*HELLO), *flags)
    opening, rest = printed.stdout.split("<|im_start|>user\n")
    assert opening == f"<|im_start|>system\n{system}<|im_end|>\n"
    assert rest.endswith(f"{question}<|im_end|>\n<|im_start|>assistant\n")
    pieces = rest.split("\n\n" + question)[0].split(GAP)
    assert len(pieces) > 1 and all(piece in text for piece in pieces)
    assert "kept" in printed.stderr


def test_a_prompt_beyond_the_scorers_window_is_scored_in_parts(on_cpu, recall_model):
    """The recall model's attention goes to what follows the question's words, here in the second part."""
    text = f"{PROSE[:9000]} zebra-xylophone-quartz 739152. {PROSE[:2000]}\n\nzebra-xylophone-quartz"
    report = on_cpu.json("compress", recall_model, "--raw", "-p", text, "--prefill-drafter", recall_model)
    assert "739152" in report["text"] and len(report["text"]) < len(text) / 8


def test_a_curve_sets_the_ratio_by_length(on_cpu, recall_model):
    flags = ("--raw", "--prefill-drafter", recall_model, "--prefill-curve", "5000:0.6 7000:0.2")
    for size in (4500, 6000):
        counts = on_cpu.json("compress", recall_model, "-p", asking(size), *flags)["compression"]
        ratio = np.interp(counts["original_tokens"], [5000, 7000], [0.6, 0.2])
        assert ratio <= counts["kept_tokens"] / counts["original_tokens"] < ratio + 0.15


def test_a_scorer_that_does_not_fit_takes_turns_with_the_model_on_cuda(build_dir, gpu, smollm2, recall_model):
    programs = Tidepool(build_dir, gpu)
    flags = (
        "--prefill-compression",
        "always",
        "--prefill-drafter",
        recall_model,
        "--max-ctx",
        "8K",
        "--kvflash",
        "off",
    )
    low, high = 256, 4096
    while high - low > 1:
        middle = (low + high) // 2
        plan = programs.call("inspect", smollm2, "--gpu-memory", f"{middle}M", "--json", *flags)
        fits = plan.returncode == 0 and json.loads(plan.stdout)["offload"]["host_bytes"] == 0
        low, high = (low, middle) if fits else (middle, high)
    run = ("run", smollm2, "-p", asking(), "--temperature", 0, "--max-tokens", 4, *flags)
    tight, roomy = programs.call(*run, "--gpu-memory", f"{high}M"), programs.call(*run)
    assert "unloaded while it works" in tight.stderr and "unloaded" not in roomy.stderr
    assert tight.returncode == 0 and tight.stdout == roomy.stdout


def test_a_short_prompt_passes_unchanged(server):
    reply = server.chat([user(asking())])
    assert "compression" not in reply and reply["kv"]["exact"]
    assert reply["usage"]["prompt_tokens"] == server.json("/tokenize", {"messages": [user(asking())]})["count"]


def test_a_request_may_override_the_settings(server):
    def kept(size, **fields):
        return server.chat([user(asking(size))], **fields).get("compression", {}).get("kept_tokens")

    assert kept(4200, prefill_compression="always") < 1500
    assert kept(5200, prefill_compression="off") is kept(5200, exact_prefill=True) is None
    assert kept(5200) < 2600 <= kept(5200, prefill_keep_ratio=0.5)
    for field, value in [("prefill_compression", "some"), ("prefill_keep_ratio", 0)]:
        status, body = server.call("/v1/chat/completions", {"messages": [user("Hi")], field: value})
        assert (status, body["error"]["param"]) == (400, field)


def test_every_protocol_says_what_was_kept_and_takes_a_prompt_beyond_the_window(server):
    text = asking(7000)
    for path, body in [
        ("/v1/completions", {"prompt": text}),
        ("/v1/responses", {"input": text}),
        ("/v1/messages", {"messages": [user(text)], "max_tokens": 20}),
    ]:
        reply = server.json(path, body)
        assert reply["compression"]["kept_tokens"] < 6144 < reply["compression"]["original_tokens"] == len(text)
        assert not reply["kv"]["exact"]


def test_later_turns_keep_the_compressed_form_and_hit_the_cache(server):
    messages = [user(asking(5100))]
    first = server.chat(messages, tools=[WEATHER], session_id="a")
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    messages += [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": PROSE[:5000]},
    ]
    second = server.chat(messages, tools=[WEATHER], session_id="a")
    messages += [second["choices"][0]["message"], user("And who grants the patent licence?")]
    third = server.chat(messages, tools=[WEATHER], session_id="a")
    assert second["compression"]["original_tokens"] == first["compression"]["original_tokens"] + 5000
    assert third["compression"] == second["compression"]
    assert cached(second) >= first["usage"]["prompt_tokens"] - 1
    assert cached(third) >= second["usage"]["prompt_tokens"] - 1


@pytest.fixture(scope="module")
def roomy(scripted_server, recall_model):
    flags = ("--prefill-compression", "auto", "--prefill-threshold", 5000, "--prefill-keep-ratio", 0.2)
    return scripted_server(HELLO, *flags, "--prefill-drafter", recall_model, "--max-ctx", 16384)


def test_the_turn_after_a_pause_is_exact_and_cached(roomy):
    messages, own = [user(asking(5100))], {"cache_salt": "pause"}
    first = roomy.chat(messages, **own)
    assert not first["kv"]["exact"]
    roomy.settle()
    messages += [first["choices"][0]["message"], user("And who grants the patent licence?")]
    second = roomy.chat(messages, **own)
    assert second["kv"]["exact"] and "compression" not in second and uncached(second) < 100

    messages += [second["choices"][0]["message"], user(asking(5200))]
    third = roomy.chat(messages, **own)
    assert third["compression"]["original_tokens"] == len(asking(5200)) and cached(third) > 5100


def test_a_cached_document_is_compressed_only_if_that_is_asked_for_or_needed(roomy):
    def ask(*later, salt="document", **fields):
        messages = [user(f"{document(5100)}\n\nWho may sublicense the work?"), *later]
        return roomy.chat(messages, cache_salt=salt, **fields).get("compression", {}).get("original_tokens", 0)

    roomy.chat([user(asking(5100))], cache_salt="document")
    roomy.settle()
    assert ask() == 0
    assert ask(salt="another") > 5100
    assert ask(prefill_compression="always") > 5100
    assert ask({"role": "assistant", "content": "Anyone."}, user(asking(9000))) > 5100 + 9000


def test_nothing_is_prefilled_whole_under_always(roomy):
    own = {"cache_salt": "always"}
    roomy.chat([user(asking(5100))], prefill_compression="always", **own)
    roomy.settle()
    assert uncached(roomy.chat([user(asking(5100))], prefill_compression="off", **own)) > 4000


def test_a_sessions_ratio_adapts_and_no_other_does(server):
    def kept(turn, **fields):
        text = f"{turn} {PROSE[:3000]} zebra-xylophone-quartz 739152. {PROSE[:3000]}\n\nzebra-xylophone-quartz"
        return server.chat([user(text)], max_tokens=1, **fields)["compression"]["kept_tokens"]

    adapted = [kept(turn, extra_body={"session_id": "b"}) for turn in range(4)]
    assert abs(adapted[-1] - adapted[0]) > 200 > abs(kept(4) - adapted[0])


def test_heartbeats_come_while_the_scorer_works(scripted_server, recall_model):
    server = scripted_server(HELLO, "--prefill-drafter", recall_model, "--max-ctx", 512, "--heartbeat", 0.01)
    body = {"messages": [user(asking(9000))], "prefill_compression": "always"}
    *beats, (_, last) = server.events("/v1/chat/completions", body)
    assert beats and last["error"]["code"] == "context_length_exceeded"


def test_a_server_without_a_scorer_refuses_to_compress(scripted_server):
    status, body = scripted_server(HELLO).call("/v1/completions", {"prompt": "Hi", "prefill_compression": "always"})
    assert status == 400 and "--prefill-drafter" in body["error"]["message"]


def test_compression_and_the_drafter_policy_share_one_scorer(tidepool, recall_model):
    flags = ("--prefill-compression", "always", "--prefill-keep-ratio", 0.5, "--kvflash", 512, "--max-ctx", 4096)
    run = ("run", recall_model, "--raw", "-p", f"{asking()} {FACT[:-8]}", "--max-tokens", 4, "--temperature", 0)
    head, drafter = (
        tidepool.json(*run, *flags, "--prefill-drafter", recall_model, "--kvflash-policy", policy)
        for policy in ("head", "drafter")
    )
    assert drafter["compression"]["kept_tokens"] == head["compression"]["kept_tokens"]
    assert drafter["memory"]["weights_bytes"] == head["memory"]["weights_bytes"]
    assert drafter["kv"]["policy"] == "drafter" and len(drafter["tokens"]) == 4


def test_bench_and_eval_measure_it(tidepool, recall_model, tmp_path):
    (tmp_path / "text").write_text(asking())
    flags = ("--prefill-compression", "always", "--prefill-keep-ratio", 0.3, "--prefill-drafter", recall_model)
    timed = tidepool.json("bench", recall_model, "-f", tmp_path / "text", "--repetitions", 1, "--max-ctx", "5K", *flags)
    assert timed["compression"]["kept_tokens"] < timed["prompt_tokens"] / 2
    assert timed["first_token_s"] > timed["compression"]["seconds"]
    cases = ("--lengths", "5K", "--tasks", "frequent", "--scored-tokens", 16, "--ask-all", "--keep-ratios", "0.6")
    own, other = tidepool.json("eval", recall_model, *cases, *flags)["budgets"]
    assert 0.3 <= own["kept_share"] < 0.6 <= other["kept_share"] < 1


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--prefill-keep-ratio", "0"), "--prefill-keep-ratio"),
        (("--prefill-keep-ratio", "nan"), "--prefill-keep-ratio"),
        (("--prefill-curve", "32K:1.5"), "--prefill-curve"),
        (("--prefill-curve", "32K:0.1,32K:0.2"), "--prefill-curve"),
        (("--prefill-curve", "0.1"), "--prefill-curve"),
        (("--prefill-density", "2"), "--prefill-density"),
        (("--prefill-compression", "auto"), "--prefill-drafter"),
    ],
)
def test_bad_settings_are_refused_at_start(on_cpu, recall_model, flags, named):
    assert named in on_cpu.refusal("serve", recall_model, "--port", 0, *flags)
