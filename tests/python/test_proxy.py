"""Proxy mode, before a second Tidepool and before a mock that misbehaves. Both are on loopback."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from programs import Tidepool
from servers import (
    CITIES,
    HELLO,
    HELLO_TEXT,
    HELLO_THOUGHT,
    HI,
    TWO_CALLS,
    WEATHER,
    WEATHER_SCHEMA,
    Server,
    cached,
    user,
)
from test_compression import GAP, PROSE, QUESTION, asking

KEY = "sk-upstream-secret"


def proxy_to(build_dir, scorer, url, *flags):
    settings = ("--prefill-compression", "auto", "--prefill-threshold", 2000, "--threads", 1, *flags)
    environment = os.environ | {"TIDEPOOL_UPSTREAM_KEY": KEY + "\r\n"}
    return Server(Tidepool(build_dir, "cpu"), scorer, "--prefill-upstream-base", url, *settings, env=environment)


@pytest.fixture(scope="module")
def proxy(build_dir, recall_model, scripted_server):
    with proxy_to(build_dir, recall_model, scripted_server(HELLO, "--api-key", KEY, "--max-ctx", 1800).url) as server:
        yield server


def chunk(delta, finish_reason=None):
    return f"data: {json.dumps({'choices': [{'index': 0, 'delta': delta, 'finish_reason': finish_reason}]})}\r\n\r\n"


class Mock(BaseHTTPRequestHandler):
    """Answers with the server's `script`: a status, a body, and whether it then stalls until the proxy hangs up."""

    def do_POST(self):
        self.server.asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, body, stalls = self.server.script
        if status:
            self.send_response(status)
            self.send_header("Content-Type", "text/event-stream" if body.startswith(("data", ":")) else "text/plain")
            self.end_headers()
            self.wfile.write(body.encode())
        if stalls:
            self.rfile.read()
            self.server.hung_up.set()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.hung_up = threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def mocked(build_dir, recall_model, mock):
    with proxy_to(
        build_dir, recall_model, f"http://127.0.0.1:{mock.server_port}/v1/", "--prefill-upstream-timeout", 2
    ) as server:
        yield server


def test_a_prompt_too_long_for_the_upstream_is_answered_and_its_next_turn_hits_the_cache(proxy):
    messages = [user(asking(5000))]
    reply = proxy.openai().chat.completions.create(model="any", messages=messages)
    message = reply.choices[0].message
    assert (message.content, message.reasoning_content, reply.choices[0].finish_reason) == (
        HELLO_TEXT,
        HELLO_THOUGHT,
        "stop",
    )
    assert reply.compression["kept_tokens"] < reply.usage.prompt_tokens < 1800 < reply.compression["original_tokens"]
    assert reply.usage.completion_tokens == len(HELLO)
    following = proxy.chat([*messages, {"role": "assistant", "content": message.content}, user("Thanks.")])
    assert cached(following) >= reply.usage.prompt_tokens - 1


def test_every_protocol_streams_through(proxy):
    openai = proxy.openai()
    pieces = [
        data["choices"][0]["text"] for _, data in proxy.events("/v1/completions", {"prompt": "Hi"}) if data != "[DONE]"
    ]
    assert len(pieces) > 3 and "".join(pieces).endswith(HELLO_TEXT)
    with openai.responses.stream(model="any", input=asking()) as stream:
        assert stream.get_final_response().output_text == HELLO_TEXT
    with proxy.anthropic().messages.stream(model="any", max_tokens=3, messages=HI) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 3)
    assert [choice["message"]["content"] for choice in proxy.chat(n=2)["choices"]] == [HELLO_TEXT] * 2
    assert proxy.json("/health") == {"status": "ok"} and len(openai.models.list().data) == 1


def test_tool_calls_pass_through(build_dir, recall_model, scripted_server):
    with proxy_to(build_dir, recall_model, scripted_server(TWO_CALLS["json"]).url) as proxy:
        tools = [{"name": "weather", "input_schema": WEATHER_SCHEMA}]
        message = proxy.anthropic().messages.create(model="any", max_tokens=99, messages=HI, tools=tools)
    assert [block.input for block in message.content[1:]] == CITIES
    assert message.stop_reason == "tool_use"


def test_an_overflow_reaches_each_client_in_the_words_that_make_it_compact(proxy):
    status, body = proxy.call("/v1/chat/completions", {"messages": [user("x" * 1900)]})
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
    status, body = proxy.call("/v1/messages", {"messages": [user("x" * 1900)], "max_tokens": 9})
    assert status == 400 and body["error"]["message"].endswith("tokens > 1799 maximum")


def test_only_what_users_and_tools_said_is_shortened(mock, mocked):
    mock.script = (200, ": comment\r\n\r\n" + chunk({"content": "Hi"}) + chunk({}, "stop"), False)
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": PROSE})}}
    messages = [
        {"role": "system", "content": PROSE},
        user(QUESTION),
        {"role": "assistant", "content": PROSE, "tool_calls": [call]},
        {"role": "tool", "content": PROSE[:4000], "tool_call_id": "1"},
    ]
    reply = mocked.chat(messages, tools=[WEATHER], model="large", temperature=0.7)
    *whole, result = mock.asked["messages"]
    assert whole == messages[:3]
    assert result["tool_call_id"] == "1" and GAP in result["content"] and len(result["content"]) < 1000
    assert mock.asked["tools"][0]["function"]["parameters"] == WEATHER_SCHEMA
    assert mock.asked.keys() == {"model", "stream", "stream_options", "messages", "tools", "temperature"}
    assert (mock.asked["model"], mock.asked["temperature"], reply["usage"]["completion_tokens"]) == ("large", 0.7, 1)


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        ((401, f"wrong key {KEY[:-2]}", False), 502, "this proxy's key"),
        ((400, json.dumps({"error": {"message": f"no such field, {KEY}"}}), False), 400, "no such field"),
        ((400, "max_tokens is too large: 900. The maximum context length is 1000", False), 400, "max_tokens is too"),
        ((429, json.dumps({"error": "slow down"}), False), 429, "slow down"),
        ((503, "<h1>\x1b down", False), 502, "down"),
        ((200, "{}", False), 502, "not a stream"),
        ((200, chunk({"content": "Hi"}), False), 502, "broke off"),
        ((200, chunk({"content": 5}), False), 502, "malformed"),
        ((200, 'data: {"error": {"message": "out of memory"}}\n\n', False), 502, "out of memory"),
        ((None, "", False), 502, "no answer"),
        ((None, "", True), 504, "silent"),
    ],
)
def test_upstream_failures_reach_the_client_in_its_own_form(mock, mocked, script, status, words):
    mock.script = script
    found, body = mocked.call("/v1/messages", {"messages": HI, "max_tokens": 9})
    assert (found, body["type"]) == (status, "error") and words in body["error"]["message"]
    assert KEY[:-2] not in json.dumps(body) + mocked.log()


def test_a_failure_in_mid_stream_ends_each_protocols_stream(mock, mocked):
    mock.script = (200, chunk({"content": "Hi"}), False)
    assert "broke off" in list(mocked.events("/v1/chat/completions", {"messages": HI}))[-1][1]["error"]["message"]
    assert list(mocked.events("/v1/messages", {"messages": HI, "max_tokens": 9}))[-1][0] == "error"
    assert list(mocked.events("/v1/responses", {"input": "Hi"}))[-1][0] == "response.failed"


def test_a_client_that_leaves_closes_the_upstream_connection(build_dir, recall_model, mock):
    mock.script = (200, chunk({"content": "Hi"}), True)
    mock.hung_up.clear()
    with proxy_to(build_dir, recall_model, f"http://127.0.0.1:{mock.server_port}") as proxy:
        events = proxy.events("/v1/chat/completions", {"messages": HI})
        # The first event comes before the upstream has been asked.
        next(data for _, data in events if data["choices"][0]["delta"].get("content"))
        events.close()
        assert mock.hung_up.wait(120)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--prefill-upstream-base", "http://127.0.0.1:1"), "--prefill-compression"),
        (("--prefill-upstream-base", "127.0.0.1:1"), "--prefill-upstream-base"),
        (("--prefill-upstream-base", f"http://me:{KEY}@127.0.0.1:1"), "--prefill-upstream-base"),
        (("--prefill-upstream-base", "http://127.0.0.1:1", "--prefill-upstream-key", f"{KEY}\r\nX: y"), "key"),
        (("--prefill-upstream-key", KEY), "--prefill-upstream-base"),
    ],
)
def test_bad_settings_are_refused_at_start(on_cpu, recall_model, flags, named):
    line = on_cpu.refusal("serve", recall_model, "--port", 0, *flags)
    assert named in line and KEY not in line
