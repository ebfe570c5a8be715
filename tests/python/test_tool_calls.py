"""Untidy calls and stray markup on each route, streamed or not. tests/text has the parser's own cases."""

import json
from typing import NamedTuple

import pytest

from servers import HI, WEATHER, WEATHER_SCHEMA
from test_dialects import DIALECTS, QUOTE, TEMPLATE
from test_proxy import chunk, mock, mocked  # noqa: F401

OSLO = {"city": "Oslo", "days": 2}
LONG = "word " * 200


def template_of(dialect):
    call, opening, *_ = DIALECTS[dialect]
    return TEMPLATE.replace("CALL", call).replace("OPENING", opening)


class Slip(NamedTuple):
    template: str
    pieces: tuple[str, ...]
    calls: list[dict]
    text: str = ""


SLIPS = {
    "no wrapper, and a value that is not closed": Slip(
        "xml",
        ("Wait.\n", "<function=weather>\n<parameter=city>\nOslo\n", "<parameter=days>\n2\n</parameter>\n</function>"),
        [OSLO],
        "Wait.",
    ),
    "a fenced call in Python's spelling": Slip(
        "json", ("```json\n{'name': 'weather', ", "'arguments': {'city': 'Oslo', 'days': 2,}}", "\n```"), [OSLO]
    ),
    "a missing quote": Slip(
        template_of("gemma"), ("<|tool_call>call:weather{city:Os", f"lo{QUOTE},days=2}}", "<tool_call|>"), [OSLO]
    ),
    "a missing tag, and a spare one": Slip(
        template_of("laguna"),
        ("<tool_call>weather<arg_key>city</arg_key>", "Oslo</arg_value>", "</tool_call></tool_call>"),
        [{"city": "Oslo"}],
    ),
    "an unknown escape": Slip(
        template_of("mistral"), ("[TOOL_CALLS]weather[ARGS]", r'{"city": "\d+"}'), [{"city": r"\d+"}]
    ),
    "an empty thought, and a stray end of one": Slip(
        "xml", ("<think>", "\n\n", "</think>", "\n\nSleet.", "</think>"), [], "Sleet."
    ),
}


class Reply(NamedTuple):
    text: str
    calls: list[str]  # the arguments of those that a client would run
    cut_short: bool


def chat(server, stream):
    request = {"messages": HI, "tools": [WEATHER], "reasoning_effort": "none"}
    if stream:
        choices = [data["choices"][0] for _, data in server.events("/v1/chat/completions", request) if data != "[DONE]"]
    else:
        choices = server.json("/v1/chat/completions", request)["choices"]
    text, calls = "", []
    for delta in (choice["delta" if stream else "message"] for choice in choices):
        text += delta.get("content") or ""
        for call in delta.get("tool_calls", []):
            calls += [""] * ("id" in call)
            calls[-1] += call["function"]["arguments"]
    end = choices[-1]["finish_reason"]
    return Reply(text, calls if end == "tool_calls" else [], end == "length")


def responses(server, stream):
    request = {"input": "Hi", "tools": [{"type": "function", **WEATHER["function"]}], "reasoning": {"effort": "none"}}
    if stream:
        events = [data for _, data in server.events("/v1/responses", request)]
        response = events[-1]["response"]
        items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    else:
        response = server.json("/v1/responses", request)
        items = [item for item in response["output"] if item["status"] == "completed"]
    text = "".join(item["content"][0]["text"] for item in items if item["type"] == "message")
    calls = [item["arguments"] for item in items if item["type"] == "function_call"]
    return Reply(text, calls, response["status"] == "incomplete")


def messages(server, stream):
    tools = [{"name": "weather", "input_schema": WEATHER_SCHEMA}]
    request = {"model": "any", "messages": HI, "max_tokens": 99, "tools": tools}
    if stream:
        with server.anthropic().messages.stream(**request) as events:
            message = events.get_final_message()
    else:
        message = server.anthropic().messages.create(**request)
    text = "".join(block.text for block in message.content if block.type == "text")
    calls = [json.dumps(block.input) for block in message.content if block.type == "tool_use"]
    return Reply(text, calls if message.stop_reason == "tool_use" else [], message.stop_reason == "max_tokens")


ROUTES = (chat, responses, messages)


@pytest.mark.parametrize("slip", SLIPS.values(), ids=SLIPS)
def test_a_slip_is_repaired_on_every_route(scripted_server, slip):
    server = scripted_server(slip.pieces, template=slip.template)
    for ask in ROUTES:
        for stream in (False, True):
            reply = ask(server, stream)
            assert (reply.text, [json.loads(call) for call in reply.calls]) == (slip.text, slip.calls)
            assert not reply.cut_short


def failing_call(city):
    return ("<tool_call>", '{"name": "weather", "arguments": {"city": "', city, '", "days": two}}', "</tool_call>")


def test_a_short_call_that_cannot_be_repaired_is_text(scripted_server):
    pieces = failing_call("Oslo")
    for ask in ROUTES:
        for stream in (False, True):
            assert ask(scripted_server(pieces), stream) == Reply("".join(pieces), [], False)


def test_a_long_call_that_fails_is_text_unless_it_has_begun_to_stream(scripted_server):
    pieces = failing_call(LONG)
    for ask in ROUTES:
        assert ask(scripted_server(pieces), False) == Reply("".join(pieces), [], False)
        assert ask(scripted_server(pieces), True) == Reply("", [], True)


def test_a_proxy_never_presents_a_call_whose_arguments_do_not_parse(mock, mocked):  # noqa: F811
    def call(index, arguments):
        return chunk({"tool_calls": [{"index": index, "function": {"name": "weather", "arguments": arguments}}]})

    mock.script = (200, call(0, '{"city": "Oslo') + call(1, "{}") + chunk({}, "tool_calls"), False)
    for ask in ROUTES:
        for stream in (False, True):
            assert ask(mocked, stream) == Reply("", [], True)
    mock.script = (200, call(0, "") + chunk({}, "tool_calls"), False)
    assert chat(mocked, True) == Reply("", ["{}"], False)
