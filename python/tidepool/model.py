"""A loaded model and its replies."""

from __future__ import annotations

import json
import os
import time
import weakref
from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tidepool import _core
from tidepool._query import Messages, Prompt, make_query


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str = ""  # JSON


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str = "cancelled"  # or stop, length, tool_calls
    tokens: list[int] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    exact: bool = False  # set at its end, if every token attended to the whole of the input, prefilled in its own order
    seed: int = 0
    first_token_seconds: float = 0  # from the call, with tokenizing and the queue
    decode_seconds: float = 0
    tokens_per_step: float = 1  # more where a drafter's candidates were accepted
    first_logits: array[float] | None = field(default=None, repr=False)
    original_tokens: int = 0  # of the turns that were compressed, as the scorer counts them
    kept_tokens: int = 0  # of those

    def message(self) -> dict[str, Any]:
        """The reply as the next message of its conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        return {"role": "assistant", "content": self.text, "reasoning_content": self.reasoning, "tool_calls": calls}


class Stream:
    """Yields the answer's text as it is decoded, while `reply` fills up. Closing or dropping it stops the work."""

    def __init__(self, core: _core.Core, query: _core.Query) -> None:
        self._began = time.perf_counter()
        self._events = core.start(query)
        self._start_seconds = time.perf_counter() - self._began
        self.reply = Reply()

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> str:
        try:
            for kind, value in self._events:
                self._take(kind, value)
                if kind == "text":
                    return str(value)
        except BaseException:
            self.close()
            raise
        self.close()
        raise StopIteration

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def wait(self) -> Reply:
        for _ in self:
            pass
        return self.reply

    def close(self) -> None:
        self._events.close()

    def _take(self, kind: str, value: Any) -> None:
        reply = self.reply
        if kind == "text":
            reply.text += value
        elif kind == "reasoning":
            reply.reasoning += value
        elif kind == "call":
            reply.tool_calls.append(ToolCall(*value))
        elif kind == "arguments":
            reply.tool_calls[-1].arguments += value
        elif kind == "end":
            reply.first_logits = array("f", value.pop("logits")) or None
            # The engine's own clock, since events may wait long to be read. It may have begun before start() returned.
            elapsed = time.perf_counter() - self._began
            reply.first_token_seconds = min(elapsed, self._start_seconds + value.pop("engine_seconds"))
            vars(reply).update(value)


class Model:
    """Any number of threads may use one; their requests share steps and the cache. See `load`."""

    def __init__(self, model: str | os.PathLike[str], *, verbose: bool = False, **settings: Any) -> None:
        settings = {"quiet": not verbose, **settings}
        named = [pair for name, value in settings.items() for pair in _named_values(name, value)]
        self._core = _core.Core(os.fsencode(model), named)
        self._closer = weakref.finalize(self, self._core.close)

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the memory, after writing out the disk cache."""
        self._closer()

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Continues text or token ids as they are, or answers a list of messages.

        The options are the fields of /v1/chat/completions, such as max_tokens, temperature, stop and tools.
        """
        return Stream(self._core, make_query(prompt, options))

    def generate(self, prompt: Prompt, **options: Any) -> Reply:
        return self.stream(prompt, **options).wait()

    def chat(self, messages: str | Messages, **options: Any) -> Reply:
        """A string is taken as the user's one message."""
        return self.generate(
            [{"role": "user", "content": messages}] if isinstance(messages, str) else messages, **options
        )

    def batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Reply]:
        """The replies in the order of the prompts, which run together."""
        if isinstance(prompts, str):
            raise TypeError("batch takes a list of prompts, not one")
        props = self.props()
        streams: deque[Stream] = deque()
        replies = []
        try:
            for prompt in prompts:
                if len(streams) >= props["parallel"] + props["max_queue"] // 2:
                    replies.append(streams.popleft().wait())
                streams.append(self.stream(prompt, **options))
            return replies + [stream.wait() for stream in streams]
        finally:
            for stream in streams:
                stream.close()

    def warm(self, prompt: Prompt, **options: Any) -> Reply:
        """Prefills a prompt into the cache, and decodes nothing."""
        return self.generate(prompt, **options, max_tokens=0, exact_only=True, prefill_compression="off")

    def tokenize(self, prompt: str | Messages, **options: Any) -> list[int]:
        """The tokens that the model would read."""
        return self._core.tokenize(make_query(prompt, options))

    def props(self) -> dict[str, Any]:
        """The plan, as /props gives it."""
        return dict(json.loads(self._core.props()))

    def stats(self) -> dict[str, Any]:
        """As /v1/stats gives them."""
        return dict(json.loads(self._core.stats()))

    def clear_cache(self) -> None:
        """In memory, not on the disk."""
        self._core.clear_cache()


def load(model: str | os.PathLike[str], *, verbose: bool = False, **settings: Any) -> Model:
    """Loads a GGUF file, a Hugging Face folder or a hub name.

    The settings are the flags of `tidepool serve`, such as kvflash=4096, max_ctx="64K" and kv_cache_dir="cache".
    """
    return Model(model, verbose=verbose, **settings)


def _named_values(name: str, value: Any) -> list[tuple[str, bytes | None]]:
    """A setting by its flag's name: once for each value, and without one for a switch that is on."""
    flag = "--" + name.replace("_", "-")
    if name == "thinking" and isinstance(value, bool):
        return [(flag, b"on" if value else b"off")]
    if name == "warm" and isinstance(value, list | tuple):
        return [(flag, os.fsencode(str(each))) for each in value if each != ""]
    if value is None or value is False:
        return []
    return [(flag, None if value is True else os.fsencode(str(value)))]
