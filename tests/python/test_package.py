"""The Python package, as it is built."""

import base64
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from recall_gguf import answer, haystack, make_facts, question
from servers import (
    CHAT,
    CITIES,
    HELLO,
    HELLO_TEXT,
    HELLO_THOUGHT,
    TWO_CALLS,
    WEATHER,
    WEATHER_SCHEMA,
    Server,
    content,
    eventually,
    user,
)

FACTS = make_facts(3)
DOCUMENT = haystack(1000, FACTS, [0.1, 0.5, 0.9])
LENGTH = len(answer(next(iter(FACTS.values()))))


@pytest.fixture(scope="module")
def package(build_dir):
    sys.path.insert(0, str(build_dir / "python"))
    return importlib.import_module("tidepool")


def test_chat_streams_and_calls(package, scripted_model):
    with package.load(scripted_model(*HELLO), device="cpu") as model:
        stream = model.stream([{"role": "user", "content": "Hi"}])
        pieces = list(stream)
        assert len(pieces) > 2 and "".join(pieces) == stream.reply.text == HELLO_TEXT
        reply = model.chat("Hi")
        assert (reply.reasoning, reply.finish_reason, reply.cached_tokens) == (
            HELLO_THOUGHT,
            "stop",
            reply.prompt_tokens - 1,
        )
    with package.load(scripted_model(*TWO_CALLS["json"]), device="cpu") as model:
        reply = model.chat("Hi", tools=[WEATHER])
        assert [json.loads(call.arguments) for call in reply.tool_calls] == CITIES
        assert (
            len(model.tokenize([{"role": "user", "content": "Hi"}, reply.message()]))
            > len(reply.message()["content"]) + 100
        )


CALLED = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "weather", "arguments": {"city": "Å"}}}]}
FILE = {"filename": "a.txt", "file_data": "data:text/plain;base64," + base64.b64encode("ebb".encode("utf-16")).decode()}
PARTS = [{"type": "text", "text": "One"}, "Two \ud83e", {"type": "file", "file": FILE}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
FORMAT = {"type": "json_schema", "json_schema": {"schema": WEATHER_SCHEMA}}


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        ([{"role": "developer", "content": "Be brief."}, user(PARTS)], {}),
        ([user([IMAGE]), {"role": "assistant", "content": "No.", "reasoning_content": "Hm."}, user("Hi")], {}),
        ([user("Hi"), CALLED, {"role": "tool", "tool_call_id": "a", "content": "Wet"}], {"tools": [WEATHER, CLOCK]}),
        ([user("Hi")], {"tools": [WEATHER], "response_format": FORMAT}),
        ([user("Hi")], {"reasoning_effort": "none"}),
        ([user("Hi")], {"thinking": {"type": "enabled"}, "chat_template_kwargs": {"enable_thinking": False}}),
    ],
)
def test_messages_make_the_prompt_that_they_make_on_the_server(
    package, scripted_model, scripted_server, messages, options
):
    with package.load(scripted_model(*HELLO), device="cpu") as model:
        tokens = model.tokenize(messages, **options)
    assert tokens == scripted_server(HELLO).json("/tokenize", {"messages": messages, **options})["tokens"]


def test_options_give_the_reply_that_they_give_on_the_server(package, on_cpu, tiny_model):
    path, plain = tiny_model("qwen2").folder, {"max_tokens": 24, "temperature": 1.5, "seed": -7}
    changes = [
        {},
        {"max_completion_tokens": 3},
        {"top_k": 2},
        {"top_p": 0.2},
        {"min_p": 0.9},
        {"logit_bias": {"65": 100}},
        {"logit_bias": {"65": 100, "66": 100}, "stop": "BA"},
        {"logit_bias": {"65": 30}, "presence_penalty": 100, "rep_window": 4},
        {"logit_bias": {"65": 30}, "frequency_penalty": 9, "rep_window": -1},
        {"response_format": {"type": "json_schema", "schema": {"enum": [7]}}},
    ]
    with package.load(path, device="cpu") as model, Server(on_cpu, path) as server:
        replies = [model.chat("Hi", **plain | change).text for change in changes]
        assert replies == [content(server.json(CHAT, {"messages": [user("Hi")], **plain, **each})) for each in changes]
    assert len(set(replies)) == len(changes)


def test_a_named_tool_is_the_one_called(package, scripted_model):
    with package.load(scripted_model(*HELLO), device="cpu") as model:
        reply = model.chat("Hi", tools=[WEATHER, CLOCK], tool_choice=CLOCK, max_tokens=200, seed=1)
    assert [call.name for call in reply.tool_calls] == ["clock"]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"top_k": -2},
        {"max_tokens": -2},
        {"logit_bias": {"65": 101}},
        {"stop": ["a"] * 65},
        {"prefill_keep_ratio": 2},
        {"tool_choice": CLOCK},
        {"thinking": {"budget_tokens": -1}},
    ],
    ids=str,
)
def test_a_value_is_refused_here_as_on_the_server(package, scripted_model, scripted_server, options):
    status, body = scripted_server(HELLO).call(CHAT, {"messages": [user("Hi")], **options})
    with package.load(scripted_model(*HELLO), device="cpu") as model, pytest.raises(ValueError) as refusal:
        model.chat("Hi", **options)
    assert status == 400 and next(iter(options)) in str(refusal.value)
    assert str(refusal.value).split(" must ")[0] == body["error"]["message"].split(" must ")[0]


def test_every_flag_of_serve_is_a_setting(package, recall_model, capfd):
    with package.load(recall_model, device="cpu", ctx_size=1024, kvflash_pin=True, max_queue=3, port=1) as model:
        assert (model.props()["window_tokens"], model.props()["max_queue"]) == (1024, 3)
    assert "--port has no effect" in capfd.readouterr().err
    with pytest.raises(RuntimeError, match="proxy"):
        package.load(recall_model, prefill_upstream_base="x")


def test_a_path_need_not_be_utf8(package, recall_model, tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.gguf")
    path.symlink_to(recall_model)
    with package.load(path, device="cpu") as model:
        assert model.tokenize("Hi") == list(b"Hi")


def test_a_drafter_shows_in_the_reply(package, recall_model):
    name, code = next(iter(FACTS.items()))
    with package.load(recall_model, device="cpu", max_ctx="2K", draft="lookup", draft_fixed=True) as model:
        reply = model.generate(DOCUMENT + question(name), max_tokens=LENGTH, temperature=0)
    assert reply.text == answer(code) and reply.tokens_per_step > 2


def test_a_reply_is_not_called_exact_before_its_end(package, recall_model):
    prompt = DOCUMENT + question(next(iter(FACTS)))
    with package.load(recall_model, device="cpu", kvflash=512, max_ctx="2K", temperature=0) as model:
        with model.stream(prompt) as stream:
            next(stream), next(stream)
        assert (stream.reply.finish_reason, stream.reply.exact) == ("cancelled", False)
        assert not model.generate(prompt, max_tokens=LENGTH).exact
        assert model.generate("abcdefgh abcdefgh", max_tokens=3).exact


def test_warm_batch_and_threads_share_one_cache(package, recall_model):
    model = package.load(recall_model, device="cpu", kvflash=512, max_ctx="2K", temperature=0)
    assert model.warm(DOCUMENT).prompt_tokens == 1000
    prompts, answers = [DOCUMENT + question(name) for name in FACTS], [answer(code) for code in FACTS.values()]
    assert [reply.text for reply in model.batch(prompts, max_tokens=LENGTH)] == answers
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, max_tokens=LENGTH).text, prompts)) == answers
    assert model.stats()["totals"]["read_tokens"] < 1200
    model.clear_cache()
    assert model.stats()["now"]["cache_tokens"] == 0


def test_a_setting_may_be_empty_or_a_list(package, recall_model):
    model = package.load(recall_model, device="cpu", kv_cache_dir="", max_ctx=512)
    with pytest.raises(ValueError):
        model.generate("x" * 600)
    model = package.load(recall_model, device="cpu", warm=["a" * 200, "b" * 200])
    assert model.generate("b" * 210, max_tokens=1).cached_tokens >= 192


def test_mistakes_raise_ordinary_exceptions(package, recall_model, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(b"GGUF" + b"\xff" * 99)
    for path, settings in (
        (tmp_path / "bad.gguf", {}),
        (recall_model, {"kvflash": "x"}),
        (recall_model, {"colour": 1}),
    ):
        with pytest.raises(RuntimeError):
            package.load(path, **settings)
    model = package.load(recall_model, device="cpu", max_ctx=512)
    for prompt, options in (("", {}), ("x" * 600, {}), ([10**9], {}), ([1.5], {}), ("x", {"top_p": 7})):
        with pytest.raises(ValueError):
            model.generate(prompt, **options)
    for prompt, options in ((None, {}), (b"x", {}), ("x", {"max_new": 1})):
        with pytest.raises(TypeError):
            model.generate(prompt, **options)
    stream = model.stream("abcdefgh abcdefgh", max_tokens=1)
    model.close()
    assert stream.wait().text == " "
    with pytest.raises(RuntimeError, match="closed"):
        model.generate("x")


@pytest.fixture
def keyboard_interrupts():
    """Python leaves SIGINT alone if it finds it ignored, as it is for a shell's background jobs."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def test_ctrl_c_stops_a_call_that_other_threads_outrun(package, scripted_model, keyboard_interrupts):
    model = package.load(scripted_model(*HELLO), device="cpu", threads=1)

    def interrupt():
        eventually(lambda: model.stats()["totals"]["read_tokens"] > 0)  # which needs the GIL
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        model.generate("x" * 32000)
    eventually(lambda: model.stats()["totals"]["requests_cancelled"] == 1)
    assert model.chat("Hi").text == HELLO_TEXT


def test_it_needs_no_other_package_and_exits_with_a_stream_open(build_dir, scripted_model):
    program = "import sys, tidepool; stream = tidepool.load(sys.argv[1], device='cpu').stream('x'); print(next(stream))"
    command = [sys.executable, "-S", "-c", program, scripted_model("tick", loop=True)]
    result = subprocess.run(command, cwd=build_dir / "python", capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, "tick\n", "")


def test_a_kvboost_program(package, recall_model):
    engine = package.KVBoost.from_pretrained(recall_model, max_cache_bytes=2e7, chunk_size=128, device="cpu")
    assert engine.warm(DOCUMENT).token_count == 1000
    name, code = next(iter(FACTS.items()))
    results = {
        mode: engine.generate("Moved. " + DOCUMENT + question(name), LENGTH, mode)
        for mode in ("baseline", "chunk_kv_reuse")
    }
    assert {result.output_text for result in results.values()} == {answer(code)}
    assert results["baseline"].kv_reuse_ratio == 0 and results["chunk_kv_reuse"].kv_reuse_ratio > 0.9
    assert results["baseline"].exact and not results["chunk_kv_reuse"].exact
    assert results["baseline"].first_token_logits.argmax() == ord(answer(code)[0])
    exact = engine.generate("Elsewhere. " + DOCUMENT, 1, package.GenerationMode.PREFIX_CACHE)
    assert exact.cached_tokens == 0 and 0 < exact.ttft_ms <= exact.total_ms

    many = engine.generate_many([DOCUMENT + question(name) for name in FACTS], LENGTH)
    assert [result.output_text for result in many] == [answer(code) for code in FACTS.values()]
    stats = engine.cache_stats()
    assert (stats["cache_hits"], stats["approximate_hits"]) == (3, 1) and stats["hot_memory_mb"] < stats[
        "budget_mb"
    ] <= 20
    assert engine.verify_correctness()
    engine.reset_cache()
    assert engine.cache_stats()["hot_chunks"] == 0
