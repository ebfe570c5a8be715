"""Structured output: random schemas against the `jsonschema` package, and how a reply under a schema ends."""

import json
import random
import subprocess

import jsonschema
import pytest

from servers import HI, content

KEYS = ["a", "b", "ab"]
AMBIGUOUS = [None, True, False, 0, 1, 2, 6, -3, 2.5, "12"]
SCALARS = [*AMBIGUOUS, "", "a", "ab", "b\n", 'é"', "a<b"]
QUOTE = '<|"|>'


def some_value(rng, depth=2):
    kind = rng.randrange(4) if depth else 0
    if kind == 2:
        return [some_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 3:
        return {key: some_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(4))}
    return rng.choice(SCALARS)


def some_schema(rng, depth=2):
    def one():
        return some_schema(rng, depth - 1)

    def few():
        return [one() for _ in range(rng.randint(1, 3))]

    keywords = [
        lambda: {"type": rng.sample(["null", "boolean", "integer", "number", "string", "array", "object"], 3)},
        lambda: {"enum": [some_value(rng) for _ in range(4)]},
        lambda: {rng.choice(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): rng.choice([-3, 1, 2.5])},
        lambda: {rng.choice(["min", "max"]) + rng.choice(["Length", "Items", "Properties"]): rng.randrange(3)},
        lambda: {"multipleOf": rng.choice([0.5, 2, 3])},
        lambda: {"pattern": rng.choice(["^a", "b", "^[^b]+$", r"^\d*$", "^(?!ab)"])},
        lambda: {"uniqueItems": True},
        lambda: {"required": rng.sample(KEYS, 1), "additionalProperties": True},
    ]
    if depth:
        keywords += [
            lambda: {rng.choice(["allOf", "anyOf", "oneOf", "prefixItems"]): few()},
            lambda: {rng.choice(["not", "items", "contains", "propertyNames"]): one()},
            lambda: {"if": one(), "then": one(), "else": one()},
            lambda: {
                "properties": dict(zip(KEYS, few(), strict=False)),
                "additionalProperties": rng.choice([True, False, one()]),
            },
            lambda: {"patternProperties": {"^a": one()}},
            lambda: {"dependentSchemas": {"a": one()}},
        ]
    schema = {"additionalProperties": True}
    for make in rng.sample(keywords, rng.randint(1, 3)):
        schema |= make()
    return schema


def in_gemmas_notation(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_gemmas_notation(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(in_gemmas_notation, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)


def between_tags(form, arguments):
    return "".join(form.format(key, v if isinstance(v, str) else json.dumps(v)) for key, v in arguments.items())


XML = "<parameter={}>\n{}\n</parameter>\n"
ARG_TAGS = "<arg_key>{}</arg_key><arg_value>{}</arg_value>"
# In the order of CallSyntax.
CALLS = {
    "tagged_json": lambda given: f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': given})}\n</tool_call>",
    "xml": lambda given: f"<tool_call>\n<function=f>\n{between_tags(XML, given)}</function>\n</tool_call>",
    "bare_json": lambda given: json.dumps({"name": "f", "parameters": given}),
    "arg_tags": lambda given: f"<tool_call>f{between_tags(ARG_TAGS, given)}</tool_call>",
    "gemma": lambda given: f"<|tool_call>call:f{in_gemmas_notation(given)}<tool_call|>",
    "json_list": lambda given: "[TOOL_CALLS]" + json.dumps([{"name": "f", "arguments": given}]),
    "named_json": lambda given: "[TOOL_CALLS]f[ARGS]" + json.dumps(given),
    "granite": lambda given: "<|tool_call|>" + json.dumps([{"name": "f", "arguments": given}]),
}


@pytest.mark.parametrize("syntax", [None, *CALLS])
def test_valid_values_come_through_and_no_invalid_one_is_complete(build_dir, scripted_model, syntax):
    rng = random.Random(str(syntax))
    cases, jobs = [], []
    for _ in range(60 if syntax else 400):
        schema, values = some_schema(rng), [some_value(rng) for _ in range(8)]
        job = {"wanted": [*map(json.dumps, values), ""]}
        if syntax:
            schema = {"properties": {"first": {"type": "integer"}, "v": schema}, "required": ["first", "v"]}
            values = [{"v": value, "first": 1} for value in values]
            job = {"wanted": [*map(CALLS[syntax], values), ""], "syntax": list(CALLS).index(syntax)}
        cases.append((schema, values))
        jobs.append(json.dumps(job | {"schema": json.dumps(schema)}))
    command = [build_dir / "schema_bench", scripted_model("Hello")]
    results = subprocess.run(command, input="\n".join(jobs).encode(), capture_output=True, check=True).stdout

    complete = 0
    for (schema, values), result in zip(cases, map(json.loads, results.splitlines()), strict=True):
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        assert "replies" in result or not any(map(is_valid, values)), (schema, result)
        for value, reply in zip(values, result.get("replies", []), strict=False):
            if not is_valid(value):
                continue
            assert reply["followed"], (schema, value, reply["text"])
            # Between tags "12" is spelled as 12 is, and the parser goes by the declared types alone.
            if syntax not in ("xml", "arg_tags") or value["v"] not in AMBIGUOUS:
                assert reply["complete"] and json.loads(reply["value"]) == value, (schema, value)
        for reply in result.get("replies", []):
            assert not reply["complete"] or is_valid(json.loads(reply["value"])), (schema, reply["text"])
            complete += reply["complete"]
    assert complete > 6 * len(cases)


def shaped(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


def ending(reply):
    return reply["choices"][0]["finish_reason"]


def test_a_reply_that_cannot_become_valid_is_cut_short_on_every_route(scripted_server):
    server = scripted_server(('"', "a", '"'))
    schema = {"type": "string", "pattern": "^[ab]$"}
    assert ending(server.chat(**shaped(schema))) == "stop"
    schema["not"] = {"const": "a"}
    reply = server.chat(**shaped(schema))
    assert (content(reply), ending(reply)) == ('"a', "length")
    form = {"type": "json_schema", "name": "reply", "schema": schema}
    assert server.json("/v1/responses", {"input": "Hi", "text": {"format": form}})["status"] == "incomplete"
    message = server.json("/v1/messages", {"messages": HI, "max_tokens": 50, "output_config": {"format": form}})
    assert message["stop_reason"] == "max_tokens"
    assert ending(server.chat(**shaped({"type": "string"}), stop="a")) == "length"


def test_a_strict_call_that_went_round_the_masks_is_cut_short(scripted_server):
    server = scripted_server(('{"name": "f", ', '"arguments": {"n": 7}}'), template="json")

    def ending_below(maximum):
        function = {"name": "f", "parameters": {"properties": {"n": {"maximum": maximum}}}, "strict": True}
        return ending(server.chat(tools=[{"type": "function", "function": function}]))

    assert (ending_below(7), ending_below(6)) == ("tool_calls", "length")


def test_markup_inside_a_string_is_part_of_the_answer(scripted_server):
    pieces = ('{"note": "', "</think>", " and ", "<tool_call>", '"}')
    tools = [{"type": "function", "function": {"name": "f"}}]
    reply = scripted_server(pieces, template="json").chat(**shaped({"type": "object"}), tools=tools)
    assert (content(reply), ending(reply)) == ("".join(pieces), "stop")


def test_a_gbnf_grammar_is_enforced_or_refused(scripted_server):
    server = scripted_server(('"', "a", '"'))
    assert content(server.chat(grammar='root ::= "ebb" | "flow"')) in ("ebb", "flow")
    assert content(server.chat(grammar="root ::= .*")) == '"a"'
    status, body = server.call("/v1/chat/completions", {"messages": HI, "grammar": "root ::= tide"})
    assert (status, body["error"]["param"]) == (400, "grammar")
