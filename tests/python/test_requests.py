"""Fields, items and blocks that today's clients send beside the usual ones."""

import base64
import json

import pytest

from scripted_gguf import FIRST_PIECE_ID
from servers import CHAT, HI, MESSAGES, RESPONSES, WEATHER, WEATHER_SCHEMA, Server, content, user

COMPLETIONS = "/v1/completions"
ROUTES = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]
NOTED = ("Noted", ".")
CALL = ("<tool_call>", '\n{"name": "weather", "arguments": ', '{"city": "Oslo"}}\n', "</tool_call>")
FLAT_WEATHER = {"type": "function", **WEATHER["function"]}
LONG = "ebb " * 50


@pytest.fixture
def noted(scripted_server):
    return scripted_server(NOTED)


def body_for(route, messages=HI, **fields):
    return {COMPLETIONS: {"prompt": "Hi"}, RESPONSES: {"input": messages}}.get(route, {"messages": messages}) | fields


def said(server, route, **fields):
    reply = server.json(route, body_for(route, reasoning_effort="none", **fields))
    if "choices" in reply:
        return reply["choices"][0].get("text") or content(reply)
    return (reply["output"][0] if route == RESPONSES else reply)["content"][0]["text"]


def tokens(server, route, messages, **fields):
    """Those of the prompt, which are its bytes, and how many of them were cached."""
    usage = server.json(route, body_for(route, messages, **fields))["usage"]
    if route == MESSAGES:
        return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
    name = "prompt_tokens" if route == CHAT else "input_tokens"
    return usage[name], usage[name + "_details"]["cached_tokens"]


@pytest.mark.parametrize("route", ROUTES)
def test_the_fields_of_other_servers_are_served(noted, route):
    assert said(noted, route, grammar='root ::= "ebb" | "flow"') in ("ebb", "flow")
    assert json.loads(said(noted, route, json_schema={"enum": [7]})) == 7
    assert said(noted, route, n_predict=1) == said(noted, route, n_predict=-1, max_tokens=1) == "Noted"
    usage = noted.json(route, body_for(route, ignore_eos=True, max_tokens=5))["usage"]
    assert usage.get("completion_tokens", usage.get("output_tokens")) == 5
    idle = {"grammar": "", "typical_p": 1.0, "xtc_probability": 0.0, "top_n_sigma": -1, "lora": [], "repeat_last_n": -1}
    assert said(noted, route, max_tokens=-1, **idle) == "Noted."


@pytest.mark.parametrize("route", ROUTES)
def test_those_that_are_not_are_refused(noted, route):
    for field in ({"grammar": "root ::= ("}, {"guided_regex": "a+"}, {"dry_multiplier": 0.8}, {"n_predict": -3}):
        status, error = noted.call(route, body_for(route, **field))
        assert status == 400 and next(iter(field)) in error["error"]["message"]


def test_every_route_answers_with_or_without_v1(noted):
    for route in ROUTES:
        assert (
            noted.json(route.removeprefix("/v1"), body_for(route)).keys() == noted.json(route, body_for(route)).keys()
        )
    assert noted.json("/models") == noted.json("/v1/models") and noted.json("/v1/health")
    assert noted.json("/v1" + MESSAGES + "/count_tokens", {"messages": HI})["input_tokens"] > 0


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_allowed_tools_limit_the_calls_and_leave_the_prompt_alone(scripted_server, route):
    server = scripted_server(CALL)
    clock = {"name": "clock", "parameters": {"type": "object", "properties": {"city": {"const": "Oslo"}}}}
    tools = [{"type": "function", **({"function": f} if route == CHAT else f)} for f in (WEATHER["function"], clock)]

    def choice(mode, *allowed):
        chosen = {"mode": mode, "tools": allowed}
        return {"type": "allowed_tools", **({"allowed_tools": chosen} if route == CHAT else chosen)}

    def called(*chosen):
        reply = server.json(route, body_for(route, tools=tools, tool_choice=choice(*chosen), max_tokens=60, seed=1))
        if route == RESPONSES:
            return {item["name"] for item in reply["output"] if "call_id" in item}
        return {call["function"]["name"] for call in reply["choices"][0]["message"].get("tool_calls", [])}

    assert called("auto", tools[0]) == {"weather"} and called("auto") == set()
    assert called("required", tools[1]) == {"clock"} and "weather" not in called("auto", tools[1])
    whole, _ = tokens(server, route, HI, tools=tools)
    assert tokens(server, route, HI, tools=tools, tool_choice=choice("auto", tools[0])) == (whole, whole - 1)
    assert server.call(route, body_for(route, tools=tools[:1], tool_choice=choice("auto", tools[1])))[0] == 400


def encoded(data):
    return base64.b64encode(data).decode()


def test_text_in_any_wrapping_is_text(noted):
    data, text = encoded(LONG.encode()), [{"type": "text", "text": LONG}]
    for part, shown in [
        ({"type": "search_result", "title": "T", "source": "S", "content": text}, "T\nS\n"),
        ({"type": "document", "title": "T", "source": {"type": "content", "content": text}}, "T\n"),
        ({"type": "document", "source": {"type": "base64", "media_type": "text/plain", "data": data}}, ""),
        ({"type": "input_file", "filename": "a.py", "file_data": f"data:text/x-python;base64,{data}"}, "a.py\n"),
        ({"type": "file", "file": {"file_data": encoded(LONG.encode("utf-16"))}}, ""),
    ]:
        assert noted.prompt_of([user([part])]) == noted.prompt_of([user(shown + LONG)])
        for route in (RESPONSES, MESSAGES):
            assert tokens(noted, route, [user([part])])[0] == tokens(noted, route, [user(shown + LONG)])[0]


@pytest.mark.parametrize("file", [{"file_data": encoded(b"%PDF-1.7\n")}, {"file_data": "no!"}, {"file_id": "file_1"}])
def test_any_other_file_is_an_attachment(noted, file):
    message = user([{"type": "input_file", **file}])
    assert noted.call(RESPONSES, {"input": [message]})[0] == 400
    assert "[attachment omitted" in noted.prompt_of([message, *HI])


def test_what_is_unknown_is_refused_while_it_is_new_and_shown_afterwards(noted):
    novel = {"type": "tide_table", "rows": LONG, "encrypted_content": LONG, "picture": "A" * 5000}
    for route, item in [(RESPONSES, novel), *((each, user([novel])) for each in (CHAT, RESPONSES, MESSAGES))]:
        status, error = noted.call(route, body_for(route, [*HI, item]))
        assert status == 400 and "tide_table" in error["error"]["message"]
        added = tokens(noted, route, [*HI, item, *HI])[0] - tokens(noted, route, HI * 2)[0]
        assert len(LONG) < added < 2 * len(LONG)
    for item in (
        {"type": "web_search_call", "action": {"query": LONG}},
        {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": LONG}]},
        {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": LONG}]},
    ):
        assert tokens(noted, RESPONSES, [*HI, item, *HI])[0] > tokens(noted, RESPONSES, HI * 2)[0] + len(LONG)
    assert noted.call(RESPONSES, {"input": [{"type": "compaction", "encrypted_content": "a"}, *HI]})[0] == 400


def test_a_schema_beside_tools_is_shown_on_every_route(noted):
    schema = {"enum": [7], "description": LONG}
    form = {"type": "json_schema", "schema": schema}
    for route, tool, fields in [
        (RESPONSES, FLAT_WEATHER, {"text": {"format": form}}),
        (CHAT, WEATHER, {"json_schema": schema}),
        (MESSAGES, {"name": "weather", "input_schema": WEATHER_SCHEMA}, {"output_config": {"format": form}}),
    ]:
        plain, shown = (tokens(noted, route, HI, tools=[tool], max_tokens=1, **more)[0] for more in ({}, fields))
        assert shown > plain + len(LONG)
    assert noted.json(MESSAGES + "/count_tokens", {"messages": HI, "tools": [tool], **fields})["input_tokens"] == shown


SEARCH = {"name": "search", "input_schema": {"type": "object"}}
DEFERRED = {"name": "weather", "description": LONG, "input_schema": WEATHER_SCHEMA, "defer_loading": True}


def searched(*blocks):
    call = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": blocks}
    return [{"role": "assistant", "content": [call]}, user([result])]


@pytest.mark.parametrize(
    "loading",
    [
        searched({"type": "tool_reference", "tool_name": "weather"}),
        [
            {
                "role": "system",
                "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "weather"}}],
            }
        ],
    ],
    ids=["result", "addition"],
)
def test_a_deferred_tool_is_defined_where_it_is_loaded(scripted_server, loading):
    server = scripted_server(CALL)
    before, _ = tokens(server, MESSAGES, HI, tools=[SEARCH])
    assert tokens(server, MESSAGES, HI, tools=[DEFERRED, SEARCH]) == (before, before - 1)
    after, found = tokens(server, MESSAGES, HI + loading, tools=[DEFERRED, SEARCH])
    assert found >= before - 20 and after > before + len(LONG)
    reply = server.json(MESSAGES, {"messages": HI + loading, "tools": [DEFERRED, SEARCH]})
    assert reply["content"][0]["input"] == {"city": "Oslo"}


def test_a_deferred_tool_that_nothing_could_load_is_listed(noted):
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "find"}
    for others in ([], [SEARCH, hosted]):
        listed = tokens(noted, MESSAGES, HI, tools=[*others, DEFERRED | {"defer_loading": False}])[0]
        assert tokens(noted, MESSAGES, HI, tools=[*others, DEFERRED])[0] == listed
    tools = [FLAT_WEATHER | {"name": "other"}, FLAT_WEATHER]
    listed = tokens(noted, RESPONSES, HI, tools=tools)[0]
    assert tokens(noted, RESPONSES, HI, tools=[tools[0], tools[1] | {"defer_loading": True}])[0] == listed


def test_a_withdrawn_tool_cannot_be_called(scripted_server):
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}}
    messages = [*HI, {"role": "system", "content": [removal]}]
    body = {"messages": messages, "tools": [SEARCH, DEFERRED | {"defer_loading": False}], "max_tokens": 40}
    assert "weather" not in [block.get("name") for block in scripted_server(CALL).json(MESSAGES, body)["content"]]


def test_additional_tools_are_listed_at_the_start_and_defined_in_place_later(scripted_server):
    server, weather = scripted_server(CALL), FLAT_WEATHER | {"description": LONG}
    item = {"type": "additional_tools", "tools": [{"type": "namespace", "name": "functions", "tools": [weather]}]}
    listed, _ = tokens(server, RESPONSES, HI, tools=[weather])
    assert tokens(server, RESPONSES, [item, *HI]) == (listed, listed - 1)
    others = [FLAT_WEATHER | {"name": "other"}]
    before, _ = tokens(server, RESPONSES, HI, tools=others)
    after, found = tokens(server, RESPONSES, [*HI, item], tools=others)
    assert found >= before - 20 and after > before + len(LONG)
    (call,) = server.json(RESPONSES, {"input": [*HI, item], "tools": others})["output"]
    assert (call["namespace"], call["name"]) == ("functions", "weather")


def test_a_search_for_tools_that_the_client_runs(scripted_server):
    server = scripted_server(("<tool_call>", '{"name": "tool_search", "arguments": {"query": "sky"}}', "</tool_call>"))
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    with server.openai().responses.stream(model="any", input=HI, tools=tools) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert (call.type, call.arguments) == ("tool_search_call", {"query": "sky"})
    output = {"type": "tool_search_output", "call_id": call.call_id, "tools": [FLAT_WEATHER | {"description": LONG}]}
    after, found = tokens(server, RESPONSES, [*HI, call.model_dump(), output], tools=tools)
    assert found >= first.usage.input_tokens and after > first.usage.input_tokens + len(LONG)


def test_tokens_that_a_gguf_file_suppresses_are_never_written(on_cpu, tmp_path, monkeypatch):
    import scripted_gguf

    usual = scripted_gguf.byte_tokenizer
    listed = {"tokenizer.ggml.suppress_tokens": [FIRST_PIECE_ID + 1, -1, 1 << 30]}
    monkeypatch.setattr(scripted_gguf, "byte_tokenizer", lambda *arguments: usual(*arguments) | listed)
    model = tmp_path / "model.gguf"
    scripted_gguf.write(model, ["High", "<audio>", " tide."])
    written = [on_cpu.call("run", model, "-p", "Hi", "--max-tokens", 9).stdout]
    with Server(on_cpu, model, "--draft", "lookup") as server:
        written += [said(server, route, max_tokens=9, logit_bias={FIRST_PIECE_ID + 1: 20}) for route in ROUTES]
    assert all(text.startswith("High") and "<audio>" not in text for text in written)


def test_nor_those_of_a_generation_config(on_cpu, smollm2, tmp_path):
    for file in smollm2.iterdir():
        if file.name != "generation_config.json":
            (tmp_path / file.name).symlink_to(file)
    paris = json.loads((smollm2 / "tokenizer.json").read_bytes())["model"]["vocab"]["ĠParis"]
    for listed in ([], [paris]):
        (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": False, "suppress_tokens": listed}))
        text = on_cpu.call("run", tmp_path, "--raw", "-p", "France's capital is the city of", "--max-tokens", 1).stdout
        assert text.strip() and ("Paris" in text) == (not listed)
