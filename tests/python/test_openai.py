"""OpenAI's routes, through its own SDK and the real engine."""

import json
import math

import openai
import pydantic
import pytest

from servers import CITIES, HELLO, HELLO_TEXT, HELLO_THOUGHT, HI, TWO_CALLS, WEATHER, WEATHER_SCHEMA, Server, user

PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
FLAT_WEATHER = {"type": "function", **WEATHER["function"]}


@pytest.fixture
def hello(scripted_server):
    return scripted_server(HELLO, "--max-ctx", 2048)


@pytest.fixture(params=["json", "xml"])
def caller(request, scripted_server):
    return scripted_server(TWO_CALLS[request.param], template=request.param)


def chat(server, messages=HI, **fields):
    return server.openai().chat.completions.create(model="any", messages=messages, **fields)


def test_a_chat_reply_parts_reasoning_from_content_and_counts_both(hello):
    reply = chat(hello)
    choice = reply.choices[0]
    assert (choice.message.content, choice.message.reasoning_content) == (HELLO_TEXT, HELLO_THOUGHT)
    assert choice.finish_reason == "stop"
    assert (reply.usage.completion_tokens, reply.usage.completion_tokens_details.reasoning_tokens) == (len(HELLO), 4)
    assert reply.usage.prompt_tokens == hello.json("/tokenize", {"messages": HI})["count"]
    assert reply.kv["exact"] and reply.timings["prefill_ms"] > 0


def test_a_stream_has_whole_characters_one_id_and_its_usage_last(hello):
    chunks = list(chat(hello, stream=True, stream_options={"include_usage": True}))
    assert chunks[0].choices[0].delta.role == "assistant" and len({chunk.id for chunk in chunks}) == 1
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == HELLO_TEXT
    assert chunks[-2].choices[0].finish_reason == "stop"
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], len(HELLO))


@pytest.mark.parametrize("cap", ["max_tokens", "max_completion_tokens"])
def test_a_cap_cuts_the_reply_even_inside_a_character(hello, cap):
    reply = chat(hello, **{cap: len(HELLO) - 1}, extra_body={"thinking": {"reply_budget": 0}})
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("red green blue \ufffd", "length")


def test_a_cap_beyond_the_context_length_is_clamped_and_a_longer_prompt_refused(hello):
    assert chat(hello, max_tokens=10**12).choices[0].finish_reason == "stop"
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2047 tokens") as refusal:
        chat(hello, [user("x" * 3000)], stream=True)
    assert refusal.value.code == "context_length_exceeded"


def test_a_stop_string_spans_tokens_and_spares_the_reasoning(hello):
    reply = chat(hello, stop=["en bl", "greeting"])
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("red gre", "stop")
    assert reply.usage.completion_tokens == HELLO.index(" blue ") + 1


def test_calls_come_whole_and_typed(caller):
    choice = chat(caller, tools=[WEATHER]).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Looking.", "tool_calls")
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == CITIES
    assert len(chat(caller, tools=[WEATHER], parallel_tool_calls=False).choices[0].message.tool_calls) == 1


def test_parallel_calls_stream_in_pieces_under_their_own_index(caller):
    chunks = chat(caller, tools=[WEATHER], stream=True)
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert len({call.id for call in deltas if call.id}) == 2
    for index, city in enumerate(CITIES):
        pieces = [call.function.arguments for call in deltas if call.index == index]
        assert len(pieces) > 2 and json.loads("".join(pieces)) == city


def test_calls_and_results_reach_the_prompt(caller):
    message = chat(caller, tools=[WEATHER]).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": [PICTURE]} for call in message.tool_calls]
    results[0]["content"] = "sunny<|im_end|>"
    messages = [*HI, message.model_dump(exclude_none=True), *results]
    prompt = caller.prompt_of(messages, tools=[WEATHER])
    assert all(text in prompt for text in ("02134", "Zürich", "sunny<|im_end|>", "[image omitted"))
    end = caller.json("/tokenize", {"prompt": "<|im_end|>", "parse_special": True})["tokens"]
    assert caller.json("/tokenize", {"messages": messages})["tokens"].count(*end) == 3


def test_a_forced_tool_overrules_the_model(caller):
    schema = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
    other = {"type": "function", "function": {"name": "thermometer", "parameters": schema}}
    forced = {"type": "function", "function": {"name": "thermometer"}}
    (call,) = chat(caller, tools=[WEATHER, other], tool_choice=forced, max_tokens=400).choices[0].message.tool_calls
    assert call.function.name == "thermometer" and json.loads(call.function.arguments)["unit"] in ("C", "F")
    silent = chat(caller, tools=[WEATHER], tool_choice="none", max_tokens=20).choices[0].message
    assert silent.tool_calls is None and "<tool_call>" not in silent.content


def test_a_strict_tool_holds_the_arguments_to_its_schema(caller):
    schema = {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
    strict = {"type": "function", "function": {"name": "weather", "parameters": schema, "strict": True}}
    reply = chat(caller, tools=[strict], parallel_tool_calls=False, max_tokens=400)
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {"city": "Oslo"}


def test_sixty_large_tools_do_not_break_the_grammar(scripted_server):
    text = {"type": "object", "properties": {"text": {"type": "string", "maxLength": 65536}}}
    schema = {"type": "object", "properties": {f"part_{i}": text for i in range(3)}}
    tools = [{"type": "function", "function": {"name": f"tool_{i}", "parameters": schema}} for i in range(60)]
    reply = chat(
        scripted_server(TWO_CALLS["json"], template="json"), tools=tools, tool_choice="required", max_tokens=60
    )
    assert reply.choices[0].message.tool_calls[0].function.name.startswith("tool_")


def test_a_schema_binds_the_answer_but_not_the_reasoning(hello):
    schema = {
        "type": "object",
        "properties": {"mood": {"$ref": "#/$defs/Mood"}},
        "required": ["mood"],
        "$defs": {"Mood": {"enum": ["calm", "wild"]}},
    }
    message = chat(hello, response_format={"type": "json_schema", "json_schema": {"name": "m", "schema": schema}})
    assert json.loads(message.choices[0].message.content)["mood"] in ("calm", "wild")
    assert message.choices[0].message.reasoning_content == HELLO_THOUGHT
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        chat(hello, response_format={"type": "json_schema", "json_schema": {"name": "m", "schema": {"type": "poem"}}})


def test_messages_of_every_shape_are_rendered_where_they_stand(hello):
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    assert hello.prompt_of([user(parts("one"))]) == hello.prompt_of([user("one")])
    messages = [
        {"role": "system", "content": "x-anthropic-billing-header: cch=1;\nA"},
        {"role": "developer", "content": "B"},
        user([*parts("C", "D"), PICTURE]),
        {"role": "assistant", "content": "E"},
        {"role": "system", "content": "F"},
        user("G"),
        {"role": "assistant", "content": "H"},
    ]
    turns = hello.prompt_of(messages).replace("<|im_start|>", "").split("<|im_end|>\n")
    assert turns == [
        *(
            "system\nA\n\nB",
            "user\nC\nD\n[image omitted: this model reads only text]",
            "assistant\nE",
            "user\nF",
            "user\nG",
        ),
        "assistant\n<think>\n\n</think>\n\nH",
    ]
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content\[0\]"):
        chat(hello, [user([PICTURE])])


def test_completions_take_text_tokens_and_lists_without_a_template(hello):
    client, raw = hello.openai(), f"<think>{HELLO_THOUGHT}</think>{HELLO_TEXT}"
    for prompt, choices in (("Hi", 2), ([72, 105], 2), (["Hi", "Ho"], 4)):
        reply = client.completions.create(model="any", prompt=prompt, n=2, max_tokens=50)
        assert [(choice.index, choice.text) for choice in reply.choices] == [(i, raw) for i in range(choices)]
        assert reply.usage.prompt_tokens == choices
    events = [data for _, data in hello.events("/v1/completions", {"prompt": "Hi"})]
    assert "".join(event["choices"][0]["text"] for event in events[:-1]) == raw and events[-1] == "[DONE]"


def test_a_response_streams_its_items_in_order(hello):
    with hello.openai().responses.stream(model="any", input="Hi") as stream:
        events = list(stream)
        response = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    kinds = list(dict.fromkeys(event.type.removeprefix("response.") for event in events))
    assert kinds[:4] == ["created", "in_progress", "output_item.added", "content_part.added"]
    assert (kinds[-1], response.output_text) == ("completed", HELLO_TEXT)
    assert response.output[0].content[0].text == HELLO_THOUGHT
    assert response.usage.output_tokens_details.reasoning_tokens == 4


def test_a_cut_response_is_incomplete_and_an_overflow_fails_inside_the_stream(hello):
    client = hello.openai()
    response = client.responses.create(model="any", input="Hi", max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    name, last = list(hello.events("/v1/responses", {"input": "x" * 3000}))[-1]
    assert (name, last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(model="any", input="Hi", previous_response_id="resp_1")


def test_response_items_fold_back_into_the_same_prompt_as_a_chat(caller):
    client, tools = caller.openai(), [{"type": "web_search"}, FLAT_WEATHER]
    with client.responses.stream(model="any", input=HI, tools=tools) as stream:
        done = [event.item for event in stream if event.type == "response.output_item.done"]
    calls = [item for item in done if item.type == "function_call"]
    assert [json.loads(call.arguments) for call in calls] == CITIES
    outputs = [{"type": "function_call_output", "call_id": call.call_id, "output": "sunny"} for call in calls]
    second = client.responses.create(model="any", input=[*HI, *done, *outputs], tools=tools)

    results = [{"role": "tool", "content": "sunny"}] * 2
    same = chat(caller, [*HI, chat(caller, tools=[WEATHER]).choices[0].message, *results], tools=[WEATHER]).usage
    assert same.prompt_tokens == second.usage.input_tokens == same.prompt_tokens_details.cached_tokens + 1


def test_namespaced_and_free_text_tools_come_back_in_their_own_form(scripted_server):
    calls = (
        '{"name": "mcp__sky__weather", "arguments": {"city": "Oslo"}}',
        '{"name": "patch", "arguments": {"input": "a\\nb"}}',
    )
    server = scripted_server(tuple(piece for call in calls for piece in ("<tool_call>", call, "</tool_call>")))
    space = {"type": "namespace", "name": "mcp__sky", "tools": [FLAT_WEATHER | {"parameters": WEATHER_SCHEMA}]}
    first, second = (
        server.openai()
        .responses.create(model="any", input="Hi", tools=[space, {"type": "custom", "name": "patch"}])
        .output
    )
    assert (first.namespace, first.name) == ("mcp__sky", "weather")
    assert (second.type, second.input) == ("custom_tool_call", "a\nb")
    many = [FLAT_WEATHER | {"name": f"tool_{i}"} for i in range(2000)]
    for spaces in [space | {"name": "a\n<b>"}], [space | {"name": name, "tools": many} for name in "ab"]:
        assert server.call("/v1/responses", {"input": "Hi", "tools": spaces})[0] == 400


def test_the_model_list_gives_the_context_length_that_is_served(hello):
    (model,) = hello.openai().models.list()
    assert (model.id, model.context_length, model.max_model_len) == ("scripted", 2048, 2048)
    assert hello.openai().models.retrieve("scripted").id == "scripted"
    assert hello.json("/v1/models?client_version=1")["models"][0]["context_window"] == 2048


class Answer(pydantic.BaseModel):
    is_a_city: bool


def test_a_real_model(tidepool, smollm2):
    question = [user("What is the capital of France?")]
    with Server(tidepool, smollm2, "--max-ctx", 1024) as server:
        choice = chat(server, question, temperature=0, max_tokens=10, logprobs=True, top_logprobs=3).choices[0]
        assert "Paris" in choice.message.content
        assert "".join(token.token for token in choice.logprobs.content) == choice.message.content
        for token in choice.logprobs.content:
            assert token.logprob == token.top_logprobs[0].logprob > token.top_logprobs[2].logprob
            assert sum(math.exp(other.logprob) for other in token.top_logprobs) <= 1.0001

        (paris,) = server.json("/tokenize", {"prompt": " Paris"})["tokens"]
        banned = chat(server, question, temperature=0, max_tokens=10, logit_bias={paris: -100})
        assert " Paris" not in banned.choices[0].message.content

        def stories(**fields):
            return [
                each.message.content
                for each in chat(server, [user("A story")], max_tokens=8, temperature=1.5, **fields).choices
            ]

        three = stories(seed=5, n=3)
        assert len(set(three)) == 3
        assert tidepool.on_gpu or stories(seed=6) == three[1:2]

        parsed = server.openai().chat.completions.parse(
            model="any", messages=question, response_format=Answer, max_tokens=60
        )
        assert isinstance(parsed.choices[0].message.parsed, Answer)
        # Its template knows nothing of tools, so they are written into the messages.
        assert '"name":"weather"' in server.prompt_of(question, tools=[WEATHER])
        said = server.anthropic().messages.create(
            model="any", messages=question, max_tokens=10, extra_body={"temperature": 0}
        )
        assert said.content[0].text == choice.message.content
