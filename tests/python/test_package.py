"""The Python package, as it is built."""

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
from servers import CITIES, HELLO, HELLO_TEXT, HELLO_THOUGHT, TWO_CALLS, WEATHER, eventually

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
