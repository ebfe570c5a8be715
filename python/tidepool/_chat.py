"""Messages, tools and thinking, from the dicts that OpenAI's client takes to the service's types."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from tidepool import _core
from tidepool._values import flag, integer, items, json_object, mapping, text


def make_chat(messages: Sequence[Any], options: Mapping[str, Any], schema: str | None) -> _core.Chat:
    chat = _core.Chat()
    chat.messages = [
        _message(mapping("a message", message), newest=place == len(messages))
        for place, message in enumerate(messages, 1)
    ]
    chat.answer_schema = schema
    chat.parallel_calls = flag("parallel_tool_calls", options.get("parallel_tool_calls"), default=True)
    tools = [mapping("a tool", tool) for tool in items("tools", options.get("tools"))]
    chat.tools = [_tool(tool) for tool in tools if not _is_hosted(tool)]
    _set_tool_choice(options.get("tool_choice"), chat)
    _set_thinking(options, chat)
    return chat


def _message(given: Mapping[str, Any], *, newest: bool) -> _core.Message:
    role = _core.role_named(text("a message's role", given.get("role")))
    from_user = role is _core.Role.user
    if from_user and given.get("content") is None:
        raise ValueError("a user's message needs content")
    content = _content(given.get("content"), can_take_back=newest and from_user)
    if role is not _core.Role.assistant:
        message = _core.Message(role, content)
        if role is _core.Role.tool:
            message.call_id = text("tool_call_id", given.get("tool_call_id"), "")
        return message
    message = _core.Message(role, content or text("refusal", given.get("refusal"), ""))
    message.reasoning = text("reasoning_content", given.get("reasoning_content") or given.get("reasoning"), "")
    calls = [mapping("a tool call", call) for call in items("tool_calls", given.get("tool_calls"))]
    if not calls and given.get("function_call") is not None:
        calls = [{"function": given["function_call"]}]
    message.calls = [_call(call) for call in calls]
    return message


def _content(content: Any, *, can_take_back: bool) -> str:
    """A part that is not text is refused while the caller can still take it back, and later noted in its place."""
    if isinstance(content, str):
        return text("content", content)
    joined = ""
    for part in items("content that is not a string", content):
        own = _text_of_part(part)
        if own is None and can_take_back:
            raise ValueError(f"this model reads only text, and cannot take a part of the type {part['type']}")
        if own is None:
            own = f"[{'image' if 'image' in part['type'] else 'attachment'} omitted: this model reads only text]"
        joined = _add_line(joined, own)
    return joined


def _text_of_part(part: Any) -> str | None:
    if isinstance(part, str):
        return text("a part", part)
    part = mapping("a part", part)
    kind = text("a part's type", part.get("type"), "text")
    if kind.endswith("text") or kind == "refusal":
        return text("a part's text", part.get("refusal") or part.get("text"))
    return _text_of_file(mapping("file", part.get("file")) or part) if kind in ("file", "input_file") else None


def _text_of_file(file: Mapping[str, Any]) -> str | None:
    """From base64 or a data URL, if that holds text."""
    try:
        digits = "".join(text("file_data", file.get("file_data")).split(";base64,")[-1].split())
        contents = _core.decode_text(base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True))
    except (ValueError, RuntimeError):
        return None
    return _add_line(text("filename", file.get("filename"), ""), contents)


def _add_line(lines: str, more: str) -> str:
    return lines + more if not lines or lines.endswith("\n") else f"{lines}\n{more}"


def _call(call: Mapping[str, Any]) -> _core.ToolCall:
    function = mapping("a call's function", call.get("function") or call.get("custom"))
    arguments = {"input": function["input"]} if "input" in function else function.get("arguments")
    return _core.ToolCall(
        text("a call's id", call.get("id"), ""),
        text("a call's name", function.get("name")),
        json_object("arguments", arguments) if isinstance(arguments, Mapping) else text("arguments", arguments, ""),
    )


def _is_hosted(tool: Mapping[str, Any]) -> bool:
    """Such a tool has nobody here to run it."""
    return tool.get("type") not in (None, "function", "custom")


def _tool(tool: Mapping[str, Any]) -> _core.Tool:
    if tool.get("type") == "custom":
        raise ValueError("a custom tool is not supported; make it a function")
    function = mapping("a tool's function", tool.get("function"))
    parameters = function.get("parameters")
    return _core.Tool(
        text("a tool's function.name", function.get("name")),
        text("a tool's description", function.get("description"), ""),
        _core.NO_PARAMETERS if parameters is None else json_object("a tool's parameters", parameters),
        flag("strict", function.get("strict")),
    )


def _set_tool_choice(choice: Any, chat: _core.Chat) -> None:
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = mapping("allowed_tools", choice.get("allowed_tools")) or choice
        tools = [mapping("an allowed tool", tool) for tool in items("allowed_tools", allowed.get("tools"))]
        chat.allowed_tools = {_chosen_name(tool) for tool in tools if not _is_hosted(tool)}
        choice = allowed.get("mode")
    elif isinstance(choice, Mapping):
        chat.tool_choice, chat.allowed_tools = _core.ToolChoice.named, {_chosen_name(choice)}
        return
    if choice in ("none", "required"):
        chat.tool_choice = _core.ToolChoice[choice]
    elif choice not in (None, "auto"):
        raise ValueError("tool_choice must be auto, none, required or a tool")


def _chosen_name(choice: Mapping[str, Any]) -> str:
    return text("the name in tool_choice", (mapping("tool_choice", choice.get("function")) or choice).get("name"))


def _set_thinking(options: Mapping[str, Any], chat: _core.Chat) -> None:
    if (effort := options.get("reasoning_effort")) is not None:
        chat.thinking.set_effort(text("reasoning_effort", effort))
    thinking = mapping("thinking", options.get("thinking"))
    if (kind := thinking.get("type")) is not None:
        chat.thinking.enabled = text("thinking.type", kind) != "disabled"
    chat.thinking.budget_tokens = integer("thinking.budget_tokens", thinking.get("budget_tokens"))
    chat.thinking.reserve_tokens = integer("thinking.reply_budget", thinking.get("reply_budget"))
    if (variables := options.get("chat_template_kwargs")) is not None:
        chat.set_template_variables(json_object("chat_template_kwargs", variables))
