"""A prompt and its options as the service's query."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tidepool import _core
from tidepool._chat import make_chat
from tidepool._values import flag, integer, items, json_object, mapping, number, text

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages

OPTIONS = frozenset(
    """max_tokens temperature top_k top_p min_p repetition_penalty presence_penalty frequency_penalty logit_bias seed
    stop response_format tools tool_choice parallel_tool_calls reasoning_effort thinking chat_template_kwargs cache_salt
    cache_prompt exact_only first_logits plain exact_prefill prefill_compression prefill_keep_ratio
    session_id max_completion_tokens rep_window""".split()
)
NO_LIMIT = -1  # for max_tokens, top_k and rep_window, as in llama-server and vLLM


def make_query(prompt: Prompt, options: Mapping[str, Any]) -> _core.Query:
    if unknown := options.keys() - OPTIONS:
        raise TypeError(f"unknown option {min(unknown)}; there are {', '.join(sorted(OPTIONS))}")
    schema = _schema(mapping("response_format", options.get("response_format")))
    query = _core.Query(_prompt(prompt, options, schema))
    query.schema = schema
    caps = (integer(name, options.get(name)) for name in ("max_completion_tokens", "max_tokens"))
    query.max_tokens = next((cap for cap in caps if cap not in (None, NO_LIMIT)), None)
    stop = options.get("stop")
    query.stops = [text("stop", each) for each in ([stop] if isinstance(stop, str) else items("stop", stop))]
    query.first_logits = flag("first_logits", options.get("first_logits"))
    _set_sampling(options, query)
    _set_prefill(options, query)
    return query


def _prompt(prompt: Prompt, options: Mapping[str, Any], schema: str | None) -> _core.Chat | _core.RawText | list[int]:
    if isinstance(prompt, str):
        return _core.RawText(text("the prompt", prompt), flag("plain", options.get("plain")))
    if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
        raise TypeError(f"a prompt is a string, a list of token ids or a list of messages, not {type(prompt).__name__}")
    if len(prompt) > 0 and isinstance(prompt[0], Mapping):
        return make_chat(prompt, options, schema)
    return [_token(token) for token in prompt]


def _token(value: Any) -> int:
    if (token := integer("a token id", value)) is None:
        raise ValueError("a token id must be a whole number")
    return token


def _schema(form: Mapping[str, Any]) -> str | None:
    kind = form.get("type")
    schema = form.get("schema", mapping("response_format.json_schema", form.get("json_schema")).get("schema"))
    if kind == "json_object" and schema is None:
        return _core.ANY_OBJECT
    if kind in ("json_object", "json_schema"):
        return json_object("the schema in response_format", schema)
    if form and kind != "text":
        raise ValueError("response_format.type must be text, json_object or json_schema")
    return None


def _set_sampling(options: Mapping[str, Any], query: _core.Query) -> None:
    sampling = query.sampling
    for name in ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"):
        setattr(sampling, name, number(name, options.get(name)))
    top_k, window = (integer(name, options.get(name)) for name in ("top_k", "rep_window"))
    sampling.top_k = 0 if top_k == NO_LIMIT else top_k
    sampling.penalty_window = _core.WIDEST_PENALTY_WINDOW if window == NO_LIMIT else window
    sampling.logit_bias = {
        _token(int(token) if isinstance(token, str) else token): number("logit_bias", bias) or 0
        for token, bias in mapping("logit_bias", options.get("logit_bias")).items()
    }
    if (seed := options.get("seed")) is not None:
        if isinstance(seed, bool) or not isinstance(seed, int):
            raise ValueError("seed must be a whole number")
        query.seed = seed % 2**64


def _set_prefill(options: Mapping[str, Any], query: _core.Query) -> None:
    query.cache_salt = text("cache_salt", options.get("cache_salt"), "")
    query.read_cache = flag("cache_prompt", options.get("cache_prompt"), default=True)
    query.exact_prefill = flag("exact_prefill", options.get("exact_prefill"))
    query.exact_only = flag("exact_only", options.get("exact_only")) or query.exact_prefill
    if mode := text("prefill_compression", options.get("prefill_compression"), "off" if query.exact_prefill else ""):
        if mode not in _core.Compression.__members__:
            raise ValueError("prefill_compression must be off, auto or always")
        query.compression = _core.Compression[mode]
    query.keep_ratio = number("prefill_keep_ratio", options.get("prefill_keep_ratio"))
    if isinstance(session := options.get("session_id"), str):
        query.session = text("session_id", session)
