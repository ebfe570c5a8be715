"""Anthropic's routes, through its own SDK and the real engine."""

import json

import anthropic
import pytest

from servers import CITIES, HELLO, HELLO_TEXT, HELLO_THOUGHT, HI, TWO_CALLS, WEATHER, WEATHER_SCHEMA, user

TOOLS = [{"name": "weather", "input_schema": WEATHER_SCHEMA}, {"type": "web_search_20250305", "name": "web_search"}]
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
ASK = {"model": "any", "max_tokens": 1000, "thinking": {"type": "adaptive"}}


@pytest.fixture
def hello(scripted_server):
    return scripted_server(HELLO, "--max-ctx", 2048)


@pytest.fixture(params=["json", "xml"])
def caller(request, scripted_server):
    return scripted_server(TWO_CALLS[request.param], template=request.param)


def test_streamed_and_whole_messages_agree(hello):
    client = hello.anthropic()
    with client.messages.stream(messages=HI, **ASK) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, client.messages.create(messages=HI, **ASK)):
        thought, text = message.content
        assert (thought.thinking, text.text, message.stop_reason) == (HELLO_THOUGHT, HELLO_TEXT, "end_turn")
        assert thought.signature and message.usage.output_tokens == len(HELLO)


def test_events_are_named_by_their_type_and_come_in_order(hello):
    events = list(hello.events("/v1/messages?beta=true", {"messages": HI, **ASK}))
    assert all(name == data["type"] for name, data in events)
    block = ["content_block_start", "content_block_stop"]
    frame = [name for name, _ in events if name not in ("content_block_delta", "ping")]
    assert frame == ["message_start", *block, *block, "message_delta", "message_stop"]
    assert [data["index"] for name, data in events if name == block[0]] == [0, 1]


def test_each_ending_has_its_reason(hello):
    client = hello.anthropic()
    stopped = client.messages.create(messages=HI, stop_sequences=["en bl"], **ASK)
    assert (stopped.content[-1].text, stopped.stop_reason, stopped.stop_sequence) == (
        "red gre",
        "stop_sequence",
        "en bl",
    )
    assert client.messages.create(messages=HI, **ASK | {"max_tokens": 1}).stop_reason == "max_tokens"


def test_an_overflow_has_the_words_that_start_compaction(hello):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        hello.anthropic().messages.create(messages=[user("x" * 3000)], **ASK)
    error = {"type": "invalid_request_error", "message": "prompt is too long: 3019 tokens > 2047 maximum"}
    assert refusal.value.body == {"type": "error", "error": error}


def test_a_changing_billing_line_hits_the_cache_and_the_counts_add_up(hello):
    client = hello.anthropic()
    for value in (1, 22):
        system = [
            {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={value};", "Rules. " * 60)
        ]
        usage = client.messages.create(system=system, messages=HI, **ASK).usage
        counted = client.messages.count_tokens(model="any", system=system, messages=HI, thinking=ASK["thinking"])
        assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    assert usage.input_tokens == 1


def test_calls_stream_and_their_results_reach_the_prompt(caller):
    client = caller.anthropic()
    with client.messages.stream(messages=HI, tools=TOOLS, **ASK) as stream:
        message = stream.get_final_message()
    calls = [block for block in message.content if block.type == "tool_use"]
    assert ([call.input for call in calls], message.stop_reason) == (CITIES, "tool_use")

    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "sunny"},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": [PICTURE], "is_error": True},
    ]
    client.messages.create(
        messages=[*HI, {"role": "assistant", "content": message.content}, user(results)], tools=TOOLS, **ASK
    )
    # The same conversation as a chat, whose prompt can be shown, is then cached to its last token.
    texts = ["sunny", "Error: [image omitted: this model reads only text]"]
    turn = caller.chat(tools=[WEATHER])["choices"][0]["message"]
    usage = caller.chat([*HI, turn, *({"role": "tool", "content": text} for text in texts)], tools=[WEATHER])["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1


def test_a_forced_tool_and_a_schema_are_enforced(hello):
    client = hello.anthropic()
    schema = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
    tools = [*TOOLS, {"name": "rain", "input_schema": schema}]
    call = client.messages.create(
        messages=HI, tools=tools, tool_choice={"type": "tool", "name": "rain"}, **ASK
    ).content[-1]
    assert (call.name, list(call.input)) == ("rain", ["wet"])
    message = client.messages.create(
        messages=HI, output_config={"format": {"type": "json_schema", "schema": schema}}, **ASK
    )
    assert list(json.loads(message.content[-1].text)) == ["wet"]


def test_only_a_new_picture_is_refused(hello):
    client = hello.anthropic()
    with pytest.raises(anthropic.BadRequestError, match="only text"):
        client.messages.create(messages=[user([PICTURE])], **ASK)
    later = [user([PICTURE]), {"role": "assistant", "content": "No."}, *HI]
    assert client.messages.create(messages=later, **ASK).stop_reason == "end_turn"
    assert next(iter(client.models.list())).id == "scripted"
