"""What surrounds the protocols: guards, limits, bad clients, and stopping."""

import contextlib
import functools
import itertools
import json
import resource
import select
import signal
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from scripted_gguf import JSON_TEMPLATE
from servers import CHAT, HELLO, HELLO_TEXT, HI, MESSAGES, RESPONSES, Server, cached, content, eventually, user

ENDLESS = ("tick", " tock ")


@pytest.fixture
def hello(scripted_server):
    return scripted_server(HELLO, "--max-body", "1M", "--client-timeout", 1, "--heartbeat", 0.02)


@pytest.fixture
def endless(on_cpu, scripted_model):
    with Server(on_cpu, scripted_model(*ENDLESS, loop=True), "--parallel", 2, "--max-queue", 1) as server:
        yield server


def raw(server, request):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as client:
        client.sendall(request)
        return client.makefile("rb").read()


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES, "/v1/completions", "/tokenize"])
@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b'{"messages": [', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"a": 1e999}', "too large"),
        (b'{"a": ' + b"[" * 100_000, "nested more than 64"),
        (json.dumps(dict.fromkeys(range(5000))).encode(), "4096 keys"),
        (b"{}", "is required"),
        (b" " * (2 << 20), "--max-body"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused_in_the_protocols_form(hello, path, body, named):
    status, error = hello.call(path, body)
    assert status == (413 if named == "--max-body" else 400) and named in error["error"]["message"]
    assert (error.get("type") == "error") == (path == MESSAGES)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": "Hi"}, "messages"),
        ({"messages": []}, "messages"),
        ({"tools": [{"type": "function", "function": {"name": "get weather"}}]}, "tools[0].function.name"),
        ({"tools": [{"type": "custom", "custom": {"name": "patch"}}]}, "tools[0]"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "messages[0].role"),
        ({"messages": [user(5)]}, "messages[0].content"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"stream": 1}, "stream"),
        ({"n": 1000}, "n"),
        ({"stop": [1]}, "stop[0]"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
    ],
)
def test_a_bad_field_is_named(hello, fields, named):
    status, error = hello.call(CHAT, {"messages": HI} | fields)
    assert (status, error["error"]["param"]) == (400, named)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": HI * 32769}, "at most 32768 items"),
        ({"tools": [{}] * 2049}, "at most 2048 items"),
        ({"response_format": {"type": "json_object", "schema": {"title": "a" * (513 << 10)}}}, "512 KiB"),
        ({"messages": [user("a" * (2 << 20))]}, "resulted in 524288 tokens"),
    ],
    ids=["messages", "tools", "schema", "text"],
)
def test_each_limit_is_named(scripted_server, fields, words):
    status, error = scripted_server(HELLO).call(CHAT, {"messages": HI} | fields)
    assert status == 400 and words in error["error"]["message"]


def test_unknown_fields_nulls_and_half_an_emoji_are_taken(hello):
    assert (
        content(hello.chat([user("cut \ud83e"), user("\\ud83e 🦑")], store=False, top_p=None, novelty={"a": 1}))
        == HELLO_TEXT
    )
    assert "cut \ufffd<" in hello.prompt_of([user("cut \ud83e")])


def test_other_routes_and_methods_get_json_errors(hello):
    assert hello.call("/v1/nowhere", {})[0] == 404
    assert hello.call(CHAT)[0] == 405


def test_http_as_clients_really_speak_it(hello):
    body = json.dumps({"prompt": "Hi"}).encode()
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\n"
    chunked = (
        head
        + b"Transfer-Encoding: chunked\r\n\r\n"
        + b"".join(b"%x\r\n%s\r\n" % (len(p), p) for p in (body[:5], body[5:], b""))
    )
    expecting = head + b"Expect: 100-continue\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    answer = raw(hello, chunked + expecting)
    assert answer.count(b'"tokens":[72,105]') == 2 and b"100 Continue" in answer
    assert raw(hello, b"\x16\x03\x01 not http\r\n\r\n").startswith(b"HTTP/1.1 400")
    assert raw(hello, head + b"X: " + b"x" * 100_000).startswith(b"HTTP/1.1 431")


def test_a_stalled_client_is_told_so_while_others_are_served(hello):
    with socket.create_connection(("127.0.0.1", hello.port), timeout=60) as stalled:
        stalled.sendall(b"POST /v1/messages HTTP/1.1\r\nContent-Length: 50\r\n\r\n{")
        assert content(hello.chat()) == HELLO_TEXT
        answer = stalled.makefile("rb").read()
    assert raw(hello, b"POST /v1/mess").startswith(b"HTTP/1.1 408")
    assert answer.startswith(b"HTTP/1.1 408") and b'{"type":"error"' in answer


def connect(server, sending=b""):
    client = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    client.sendall(sending)
    return client


@pytest.mark.parametrize("sent", [b"", b"POST /tokenize HT", b"GET /health HTTP/1.1\r\n\r\n"], ids=str)
def test_idle_connections_keep_nobody_out_and_stay_usable(scripted_server, sent):
    server = scripted_server(HELLO, "--client-timeout", 120)
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(connect(server, sent)) for _ in range(600)]
        if sent.endswith(b"\n"):
            assert all(client.recv(4096).startswith(b"HTTP/1.1 200") for client in idle)
        assert server.call("/health")[0] == 200 and content(server.chat()) == HELLO_TEXT
        request = b'POST /tokenize HTTP/1.1\r\nContent-Length: 14\r\n\r\n{"prompt":"a"}'
        idle[0].sendall(request.removeprefix(sent))
        assert idle[0].recv(4096).startswith(b"HTTP/1.1 200")


def test_the_longest_idle_connections_make_room_when_descriptors_are_few(on_cpu, scripted_model):
    few = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (64, 64))
    with Server(on_cpu, scripted_model(*HELLO), preexec_fn=few) as server, contextlib.ExitStack() as stack:
        idle = [stack.enter_context(connect(server)) for _ in range(100)]
        assert content(server.chat()) == HELLO_TEXT
        assert idle[0].recv(1) == b""


def test_a_request_too_many_hears_why_though_it_is_still_sending(scripted_server):
    server = scripted_server(HELLO, "--client-timeout", 120)
    head = b"POST /tokenize HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 9\r\n\r\n"
    with contextlib.ExitStack() as stack:
        for _ in range(512):
            assert b" 100 " in stack.enter_context(connect(server, head)).recv(4096)
        status, error = server.call(CHAT, {"messages": [user("x" * (16 << 20))]})
        assert status == 503 and "512 requests" in error["error"]["message"]
        assert server.call("/health")[0] == 200
    eventually(lambda: server.call(CHAT, {"messages": HI})[0] == 200)


def test_large_bodies_wait_for_memory_and_small_ones_pass_them(scripted_server):
    server = scripted_server(HELLO, "--client-timeout", 120)
    head = b"POST /tokenize HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % (32 << 20)
    with contextlib.ExitStack() as stack:
        let_in = [stack.enter_context(connect(server, head)) for _ in range(7)]
        assert all(b" 100 " in client.recv(4096) for client in let_in)
        waiting = stack.enter_context(connect(server, head))
        assert content(server.chat()) == HELLO_TEXT
        assert not select.select([waiting], [], [], 0)[0]
        let_in[0].close()
        assert b" 100 " in waiting.recv(4096)


def test_a_long_list_of_tokens_comes_whole(hello):
    text = "a b " * 150_000  # several parts of the answer, and two batches of words
    reply = hello.json("/tokenize", {"prompt": text})
    assert reply == hello.json("/tokenize", {"prompt": ""}) | {"tokens": list(text.encode()), "count": len(text)}


def test_foreign_hosts_and_origins_need_leave(hello, on_cpu, scripted_model):
    foreign = ({"Host": "shop.example"}, {"Origin": "https://shop.example"})
    assert [hello.call("/props", headers=headers)[0] for headers in (*foreign, {"Origin": "null"})] == [403] * 3
    assert hello.call("/props", headers={"Origin": hello.url})[0] == 200
    with Server(
        on_cpu, scripted_model(*HELLO), "--allow-host", "shop.example", "--allow-origin", "https://shop.example"
    ) as server:
        assert [server.call("/props", headers=headers)[0] for headers in foreign] == [200] * 2
        preflight = server.open(CHAT, headers=foreign[1], method="OPTIONS")
        assert preflight.getheader("Access-Control-Allow-Origin") == "https://shop.example"


def test_a_key_works_by_either_header_and_nothing_private_is_logged(on_cpu, scripted_model):
    with Server(on_cpu, scripted_model(*HELLO), "--api-key", "sesame") as server:
        for headers in ({}, {"Authorization": "Bearer sesam"}, {"x-api-key": "Sesame"}):
            assert [server.call(path, headers=headers)[0] for path in ("/v1/models", "/v1/stats", "/metrics")] == [
                401
            ] * 3
        assert server.call("/health")[0] == 200
        private = [user("a private matter")]
        server.openai("sesame").chat.completions.create(model="private", messages=private)
        server.anthropic("sesame").messages.create(model="private", messages=private, max_tokens=5)
        server.call("/nowhere?private", {"private": 1}, {"x-api-key": "sesame"})
    assert CHAT in server.log() and "private" not in server.log() and "sesame" not in server.log()


def test_the_log_has_a_refusals_path_and_reason_but_not_its_text(on_cpu, scripted_model):
    quoting = "{% if 'private' in messages[0].content %}{{ raise_exception(messages[0].content) }}{% endif %}"
    schema = {"type": "json_object", "schema": {"type": "private"}}
    refusals = [
        ("/v1/embeddings", {}, "404", "there is no route"),
        (CHAT, {"messages": [user([{"type": "private"}])]}, "400", "messages[0].content[0] is of a type"),
        (CHAT, {"messages": [user("private")]}, "400", "the chat template cannot render"),
        (CHAT, {"messages": HI, "response_format": schema}, "400", "response_format cannot be enforced"),
        (MESSAGES, {"messages": HI, "tool_choice": {"type": "tool", "name": "private"}}, "400", "tool_choice names"),
        (RESPONSES, {"input": "a" * 600}, "400", "the context length is 512"),
        (RESPONSES, {"input": "a" * 600, "stream": True}, "200", "the context length is 512"),
    ]
    model = scripted_model(*HELLO, template=quoting + JSON_TEMPLATE)
    with Server(on_cpu, model, "--max-ctx", 512) as server:
        for path, body, status, reason in refusals:
            server.open(path, body).read()
            eventually(
                lambda wanted=(f"{path} {status}", reason): any(
                    all(w in line for w in wanted) for line in server.log().splitlines()
                )
            )
    assert "private" not in server.log()


def test_a_busy_port_is_reported_at_once(hello, on_cpu):
    assert "--port" in on_cpu.refusal("serve", "no-such-model", "--port", hello.port)


@pytest.mark.parametrize(("path", "beat"), [(CHAT, None), (MESSAGES, "ping"), (RESPONSES, "response.in_progress")])
def test_a_long_prefill_has_heartbeats_and_a_cancelled_one_keeps_its_progress(hello, path, beat):
    messages = [user(path * (30_000 // len(path)))]
    events = hello.events(path, {"messages": messages, "input": messages})
    assert [name for name, _ in itertools.islice(events, 5)].count(beat) >= 3  # some may precede the opening
    (request,) = eventually(lambda: [each for each in hello.stats()["requests"] if each["held_tokens"] > 500])
    events.close()
    hello.settle()
    assert request["phase"] == "prefill" and hello.stats()["now"]["used_tokens"] == 0
    assert cached(hello.chat([user(messages[0]["content"][:600])])) > 500


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_stops_its_work(endless, stream):
    with endless.send(CHAT, {"messages": HI, "stream": stream}):
        eventually(lambda: endless.stats()["totals"]["written_tokens"] > 0)
    endless.settle()
    assert endless.stats()["totals"]["requests_cancelled"] == 1


def test_a_full_queue_refuses_and_recovers(endless):
    clients = [endless.send(CHAT, {"messages": HI}) for _ in range(3)]
    eventually(lambda: endless.stats()["now"]["requests_waiting"] == 1 and len(endless.stats()["requests"]) == 3)
    response = endless.open(MESSAGES, {"messages": HI})
    assert (response.status, json.load(response)["error"]["type"]) == (429, "rate_limit_error")
    assert response.getheader("Retry-After") and endless.json(MESSAGES + "/count_tokens", {"messages": HI})
    for client in clients:
        client.close()
    endless.settle()
    assert content(endless.chat(max_tokens=1)) == "tick"


def test_sigterm_drains_and_a_second_one_does_not(endless):
    finite, infinite = (endless.events(CHAT, {"messages": HI, "max_tokens": cap}) for cap in (3000, None))
    next(finite), next(infinite)
    endless.process.send_signal(signal.SIGTERM)
    *_, (_, last), (_, done) = finite
    assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
    with pytest.raises(ConnectionError):
        endless.call("/health")
    endless.process.send_signal(signal.SIGTERM)
    assert "[DONE]" not in [data for _, data in infinite]
    assert endless.process.wait(60) == 0


def test_metrics_follow_the_requests(hello):
    def written():
        families = text_string_to_metric_families(hello.open("/metrics").read().decode())
        return {sample.name: sample.value for each in families for sample in each.samples}[
            "tidepool_written_tokens_total"
        ]

    before = written()
    hello.chat()
    assert written() == before + len(HELLO)
