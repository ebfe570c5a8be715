"""The reasoning and tool syntax of Gemma, Laguna and Mistral, found from a template and followed through the server."""

import json

import pytest

from servers import CITIES, HI, WEATHER
from text_support import ask_model, write_gguf

TEMPLATE = r"""
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for message in messages %}{{ '\n<|im_start|>' + message.role + '\n' + message.content }}
  {%- for call in message.tool_calls %}{% set name = call.function.name %}{% set given = call.function.arguments %}CALL
  {%- endfor %}<|im_end|>
{%- endfor %}{{ '\n<|im_start|>assistant\n' }}OPENING"""
NINE = "{% if call.id | length != 9 %}{{ raise_exception('the id is too long') }}{% endif %}"
QUOTE = '<|"|>'

# How a template writes a call and opens a reply; the reasoning and the two calls that the model then writes.
DIALECTS = {
    "gemma": (
        "<|tool_call>call:{{ name }}{ {{- given | join }}}<tool_call|>",
        r"{% if not enable_thinking %}{{ '<|channel>thought\n<channel|>' }}{% endif %}",
        ("<|channel>", "thought\n", "Hm.", "<channel|>"),
        (f"<|tool_call>call:weather{{city:{QUOTE}02", f"134{QUOTE},days:2}}<tool_call|>"),
        (f"<|tool_call>call:weather{{city:{QUOTE}  Zürich\n  West{QUOTE}", "}<tool_call|>"),
    ),
    "laguna": (
        "<tool_call>{{ name }}<arg_key>{{ given | join }}</arg_key></tool_call>",
        "{{ '<think>' if enable_thinking else '</think>' }}",
        ("Hm.", "</think>"),
        (
            "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>02",
            "134</arg_value>\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n",
        ),
        ("<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>  Zürich\n  West</arg_value>\n", "</tool_call>"),
    ),
    "mistral": (
        NINE + "[TOOL_CALLS]{{ name }}[ARGS]{{ given | tojson }}",
        "{% if enable_thinking %}[THINK]{% endif %}",
        ("Hm.", "[/THINK]"),
        ('[TOOL_CALLS]weather[ARGS]{"city": "02', '134", "days": 2}'),
        ("[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]", json.dumps(CITIES[1])),
    ),
    "mistral-list": (
        NINE + "[TOOL_CALLS][{{ call.function | tojson }}]",
        "",
        (),
        ('[TOOL_CALLS][{"name": "weather", "arguments": {"city": "02', '134", "days": 2}}'),
        (', {"name": "weather", "arguments": ', json.dumps(CITIES[1]) + "}]"),
    ),
}


@pytest.fixture(params=DIALECTS)
def dialect(request):
    return request.param


@pytest.fixture
def server(dialect, scripted_server):
    call, opening, *script = DIALECTS[dialect]
    template = TEMPLATE.replace("CALL", call).replace("OPENING", opening)
    return scripted_server(sum(script, ()), template=template, more_tags=("<|channel>",))


def ask(server, messages=HI, tools=(WEATHER,), **fields):
    request = {"messages": messages, "tools": tools, "reasoning_effort": "low", "max_tokens": 400, "seed": 1, **fields}
    return server.json("/v1/chat/completions", request)["choices"][0]["message"]


def arguments(message):
    assert {call["function"]["name"] for call in message["tool_calls"]} == {"weather"}
    return [json.loads(call["function"]["arguments"]) for call in message["tool_calls"]]


def test_reasoning_and_calls_come_apart_and_go_back_into_the_prompt(server, dialect):
    message = ask(server)
    assert arguments(message) == CITIES
    assert not message["content"]
    assert message.get("reasoning_content") == (None if dialect == "mistral-list" else "Hm.")
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "sleet"} for call in message["tool_calls"]]
    tokens = server.json("/tokenize", {"messages": [*HI, message, *results], "tools": [WEATHER]})["tokens"]
    assert bytes(token for token in tokens if token < 256).count(b"sleet") == 2


def test_a_grammar_allows_the_models_own_spelling(server):
    assert arguments(ask(server, tool_choice="required")) == CITIES


def test_a_grammar_overrules_the_model(server):
    schema = {"type": "object", "properties": {"days": {"const": 5}}, "required": ["days"]}
    tool = {"type": "function", "function": {"name": "weather", "parameters": schema}}
    assert arguments(ask(server, tools=[tool], tool_choice="required", parallel_tool_calls=False)) == [{"days": 5}]


def test_arguments_with_too_many_keys_reach_the_template_as_text(scripted_server):
    server = scripted_server(("Hello",))

    def shown(keys):
        function = {"name": "weather", "arguments": json.dumps(dict.fromkeys(range(keys), 0))}
        message = {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]}
        tokens = server.json("/tokenize", {"messages": [*HI, message, *HI]})["tokens"]
        return bytes(token for token in tokens if token < 256)

    assert b"unparsed" not in shown(4096)
    assert b"unparsed" in shown(4097)


def test_a_thinking_budget_closes_gemmas_channel(scripted_server):
    call, opening, *_ = DIALECTS["gemma"]
    script = ("<|channel>", "thought\n", "a, ", "b, ", "c, ", "d.", "<channel|>", "Done.")
    server = scripted_server(script, template=TEMPLATE.replace("CALL", call).replace("OPENING", opening))
    assert ask(server, thinking={"type": "enabled", "budget_tokens": 2}, max_tokens=30)["reasoning_content"] == "a, b,"


def test_a_template_without_a_system_role_still_gets_the_system_prompt(scripted_server):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    server = scripted_server(("Hello",), template=refusal + TEMPLATE)
    tokens = server.json("/tokenize", {"messages": [{"role": "system", "content": "Be kind."}, *HI]})["tokens"]
    assert b"user\nBe kind.\n\nHi" in bytes(token for token in tokens if token < 256)


def test_markup_that_a_file_calls_control_tokens_is_shown_to_the_parser(build_dir, tmp_path):
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["a", "aa", "<bos>", "<turn|>", QUOTE, "[ARGS]"]
    keys = {"ggml.model": "gemma4", "ggml.tokens": tokens, "ggml.token_type": [6] * 256 + [1, 1, 3, 3, 3, 3]}
    model = write_gguf(tmp_path / "model.gguf", keys | {"ggml.merges": ["a a"], "ggml.bos_token_id": 258})
    assert ask_model(build_dir, model, written=[258, 260, 256, 261, 259])["written"] == QUOTE + "a[ARGS]"
