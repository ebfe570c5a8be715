"""Conversations in any order reach a template that is particular about turns, and stay cached as they grow."""

import itertools
import json
import random

import pytest

from scripted_gguf import JSON_TEMPLATE
from servers import CHAT, HI, MESSAGES, RESPONSES, WEATHER, WEATHER_SCHEMA, Server, cached, content, user

NOTED = ("Noted", ".")
PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def rule(messages, broken):
    return f"{{% for m in {messages} %}}{{% if {broken} %}}{{{{ raise_exception('no') }}}}{{% endif %}}{{% endfor %}}"


OUT_OF_TURN = "(m.role == 'user') != (loop.index0 % 2 == 0)"
AFTER_CALL = "(not loop.first and (loop.previtem.tool_calls or loop.previtem.role == 'tool'))"
# Each has the rules of a family's own templates.
TEMPLATES = {
    "lenient": JSON_TEMPLATE,
    "mistral": rule("messages if m.role in ['user', 'assistant'] and not m.tool_calls", OUT_OF_TURN)
    + rule("messages", "m.role == 'assistant' and not m.content and not m.tool_calls")
    + JSON_TEMPLATE,
    "gemma3": rule("messages", OUT_OF_TURN) + PLAIN,
    "qwen35": rule("[1]", "not messages | selectattr('role', 'eq', 'user') | list") + JSON_TEMPLATE,
    "gemma4": JSON_TEMPLATE.replace(
        "text_of(m.content) + '\\n</tool_r", f"(m.content if {AFTER_CALL} else '') + '\\n</tool_r"
    ),
    "fussy": rule("messages", "not loop.first and m.role == loop.previtem.role")
    + rule("messages", "not (m.content | trim or m.tool_calls)")
    + rule("messages", "m.role != 'tool' and not loop.first and loop.previtem.tool_calls")
    + JSON_TEMPLATE,
}


def history(letters, route=CHAT):
    """A message for each letter: system, user, assistant, one call, two calls, a tool's result. Capitals are empty."""
    messages, calls, results = [], itertools.count(), itertools.count()
    for place, letter in enumerate(letters):
        text = f"<{place}>" * 30 if letter.islower() else ""
        if letter in "cd":
            ids = [f"call_{next(calls)}" for _ in range(1 + (letter == "d"))]
            arguments = {"city": text}
            function = {"name": "weather", "arguments": json.dumps(arguments)}
            messages += {
                CHAT: [{"role": "assistant", "tool_calls": [{"id": i, "function": function} for i in ids]}],
                RESPONSES: [{"type": "function_call", "call_id": i, **function} for i in ids],
                MESSAGES: [
                    {
                        "role": "assistant",
                        "content": [{"type": "tool_use", "id": i, "name": "weather", "input": arguments} for i in ids],
                    }
                ],
            }[route]
        elif letter in "tT":
            answered = f"call_{next(results)}"
            messages.append(
                {
                    CHAT: {"role": "tool", "tool_call_id": answered, "content": text},
                    RESPONSES: {"type": "function_call_output", "call_id": answered, "output": text},
                    MESSAGES: user([{"type": "tool_result", "tool_use_id": answered, "content": text}]),
                }[route]
            )
        else:
            messages.append({"role": {"s": "system", "u": "user", "a": "assistant"}[letter.lower()], "content": text})
    return messages


@pytest.fixture(params=TEMPLATES)
def server(request, scripted_server):
    return scripted_server(NOTED, template=TEMPLATES[request.param])


def test_any_history_is_shown_whole_and_in_order_and_grows_only_at_its_end(server):
    rng = random.Random(1)
    short = ["".join(letters) for size in (1, 2) for letters in itertools.product("suUaAcdtT", repeat=size)]
    for letters in short + ["".join(rng.choices("suuUaaAcdttT", k=8)) for _ in range(40)]:
        prompt = server.prompt_of(history(letters + "u"), tools=[WEATHER])
        places = [prompt.index(f"<{place}>" * 30) for place, letter in enumerate(letters + "u") if letter.islower()]
        # What stands between calls and results joins their turn, where text comes first.
        spoken = [
            at for at, letter in zip(places, filter(str.islower, letters + "u"), strict=True) if letter not in "cd"
        ]
        assert spoken == sorted(spoken), letters
        longer = server.prompt_of(history(letters + "u" + "".join(rng.choices("uaAct", k=3)) + "u"), tools=[WEATHER])
        assert longer.startswith(prompt[: places[-1] + 90]), letters


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_each_turn_of_an_untidy_conversation_finds_the_last_in_the_cache(server, route):
    tool = {CHAT: WEATHER, RESPONSES: {"type": "function", **WEATHER["function"]}}.get(
        route, {"name": "weather", "input_schema": WEATHER_SCHEMA}
    )
    letters, before = "s", 0
    for more in ("ct", "dtt", "u", "u", "Au", "cu", "aau", "act"):
        letters += more
        messages = history(letters, route)
        body = {"input" if route == RESPONSES else "messages": messages, "tools": [tool], "cache_salt": route}
        usage = server.json(route, body)["usage"]
        found = usage.get("prompt_tokens_details", usage.get("input_tokens_details", {})).get("cached_tokens")
        total = usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
        # All but the end of the last message and the opening of the reply.
        assert usage.get("cache_read_input_tokens", found) >= before - 20, letters
        before = total


def turns(server, letters):
    shown = server.prompt_of(history(letters)).replace("<|im_start|>", "").split("<|im_end|>\n")[:-1]
    return [turn.split("\n")[0] + "".join(c for c in "012345" if f"<{c}>" in turn) for turn in shown]


def test_only_what_a_template_refuses_is_rewritten(scripted_server):
    lenient, mistral, qwen = (scripted_server(NOTED, template=TEMPLATES[n]) for n in ("lenient", "mistral", "qwen35"))
    assert turns(lenient, "uuAu") == turns(qwen, "uuAu") == ["user0", "user1", "assistant", "user3"]
    assert turns(mistral, "uuAu") == ["user01", "assistant", "user3"]
    assert turns(qwen, "uctu") == ["user0", "assistant1", "user2", "user3"]
    assert turns(mistral, "uctu") == ["user0", "assistant1", "user2", "assistant", "user3"]
    assert turns(qwen, "sau") == ["system0", "assistant1", "user2"]
    assert turns(qwen, "sct") == ["system0", "user", "assistant1", "user2"]


def test_a_history_may_end_with_anyone(server):
    for letters in ("s", "a", "sa", "uaa", "uc", "udt", "uA", "t"):
        assert content(server.chat(history(letters), tools=[WEATHER])) == "Noted.", letters


def test_a_result_without_an_id_answers_the_first_open_call(scripted_server):
    server = scripted_server(NOTED, template="{% for m in messages %}{{ m.tool_call_id }} {% endfor %}" + JSON_TEMPLATE)
    messages = history("udtt")
    messages[2]["tool_call_id"], messages[3]["tool_call_id"] = "call_1", None
    assert server.prompt_of(messages).split()[:2] == ["call_1", "call_0"]


def test_a_system_prompt_that_a_template_loses_in_a_tool_loop_is_kept(scripted_server):
    losing = "{% set messages = messages[1:] if messages[0].role == 'system' and messages[3] else messages %}"
    assert turns(scripted_server(NOTED, template=losing + JSON_TEMPLATE), "suct") == ["user01", "assistant2", "user3"]


def test_a_rule_that_no_probe_meets_is_kept_too(scripted_server):
    server = scripted_server(
        NOTED, template=rule("messages", "loop.index0 > 5 and m.role == loop.previtem.role") + PLAIN
    )
    assert content(server.chat(history("uauauauu"))) == "Noted."


@pytest.mark.parametrize("need", ["{% for tool in tools %}{% endfor %}", rule("[1]", "not tools")])
def test_a_template_file_that_needs_tools_starts(on_cpu, scripted_model, tmp_path, need):
    (tmp_path / "template").write_text(need + TEMPLATES["mistral"])
    with Server(on_cpu, scripted_model(*NOTED), "--chat-template-file", tmp_path / "template") as server:
        assert "These functions" in server.prompt_of(history("suu"), tools=[WEATHER])
        assert server.call(CHAT, {"messages": HI})[0] == (400 if "raise" in need else 200)


@pytest.mark.parametrize("opening", ["u", "su"])
def test_a_schema_beside_tools_is_shown_where_it_stays_cached(server, opening):
    schema = {"type": "object", "properties": {"verdict": {"const": 1}}, "required": ["verdict"]}
    fields = {"tools": [WEATHER], "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    assert server.prompt_of(history(opening), **fields).count(json.dumps(schema, separators=(",", ":"))) == 1
    first, second = (server.chat(history(opening + more), max_tokens=1, **fields) for more in ("", "ct"))
    assert cached(second) >= first["usage"]["prompt_tokens"] - 20


EFFORT = "[{{ reasoning_effort | default('unset') }}]" + PLAIN


@pytest.mark.parametrize(
    ("taken", "shown"),
    [
        (None, "unset unset low low medium high xhigh max"),
        (["low", "medium", "xhigh"], "unset unset low low medium xhigh xhigh xhigh"),
        (["none", "high"], "unset none high high high high high high"),
    ],
)
def test_an_effort_reaches_the_template_as_the_nearest_that_it_takes(scripted_server, taken, shown):
    check = rule("[1]", f"reasoning_effort is defined and reasoning_effort not in {taken}") if taken else ""
    server = scripted_server(NOTED, template=check + EFFORT)
    efforts = (None, "none", "minimal", "low", "medium", "high", "xhigh", "max")
    assert [server.prompt_of(HI, reasoning_effort=effort)[1:].split("]")[0] for effort in efforts] == shown.split()


def test_granites_switch_and_its_form_of_calls(on_cpu, scripted_model, scripted_server):
    own = "{% if messages[0].role != 'system' %}{{ '<|tool_call|>' if tools else '<think>!' if thinking }}{% endif %}"
    script, template = ("<think>", "Hm.", "</think>", "Yes."), own + "{{ tools | tojson }}" + PLAIN
    model, server = scripted_model(*script, template=template), scripted_server(script, template=template)
    assert "<think>" in server.prompt_of(HI, reasoning_effort="low")
    assert "<think>" not in server.prompt_of(HI, reasoning_effort="none") + server.prompt_of(HI)
    assert content(server.chat(chat_template_kwargs={"thinking": True})) == "Yes."
    ran = (on_cpu.call("run", model, "-p", "Hi", "--json", "--thinking", word).stdout for word in ("on", "off"))
    on, off = (json.loads(report)["prompt_tokens"] for report in ran)
    assert on > off
    prompt = server.prompt_of(history("sudtt"), tools=[WEATHER])
    assert prompt.count('<|tool_call|>[{"name": ') == 2 and prompt.count('{"name": "weather", "arguments"') == 2
