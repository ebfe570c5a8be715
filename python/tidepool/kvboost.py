"""KVBoost's interface, so that its programs run after changing their import."""

from __future__ import annotations

import importlib
import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from tidepool.model import Model, Reply

CHUNK_TOKENS = 64
KV_TYPES = {16: "f16", 8: "q8_0", 4: "q4_0"}
# These tune how KVBoost cuts and stores chunks, which has no counterpart here.
WITHOUT_EFFECT = frozenset(
    """chunk_size max_chunks recency_window_chunks chunk_boundary_window overlap_k sink_tokens block_size num_blocks
    torch_dtype dtype""".split()
)


class GenerationMode(str, Enum):
    BASELINE = "baseline"
    PREFIX_CACHE = "prefix_cache"
    CHUNK_KV_REUSE = "chunk_kv_reuse"


class RecomputeStrategy(str, Enum):
    SELECTIVE = "selective"
    CACHEBLEND = "cacheblend"
    NONE = "none"


@dataclass
class WarmResult:
    chunks_stored: int
    token_count: int
    chunk_size: int
    chunk_boundary_aligned: bool
    partial_tail_tokens: int
    alignment_warning: str | None = None  # a partial last chunk is reused too, so there is never one

    def __int__(self) -> int:
        return self.chunks_stored


@dataclass
class GenerationResult:
    mode: str
    prompt: str
    output_text: str
    generated_tokens: int
    ttft_ms: float  # with tokenizing, lookup and repair
    total_ms: float
    tokens_per_sec: float
    kv_reuse_ratio: float
    prompt_tokens: int
    cached_tokens: int
    first_token_logits: Any = field(default=None, repr=False)  # a numpy array, if numpy is there
    exact: bool = False  # every token attended to the whole input, and none of it was moved text


class KVBoost:
    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        max_cache_bytes: float | None = None,
        recompute_strategy: str = "selective",
        recompute_overlap: int = 16,
        recompute_ratio: float = 0.15,
        kv_cache_bits: int = 16,
        disk_cache_dir: str | os.PathLike[str] | None = None,
        device: Any = None,
        streaming_config: Any = None,
        **settings: Any,
    ) -> None:
        """`model` is a name, a path, or a transformers model, whose files are then loaded afresh.

        Further settings are those of `tidepool.load`.
        """
        if kv_cache_bits not in KV_TYPES:
            raise ValueError(f"kv_cache_bits must be 16, 8 or 4, not {kv_cache_bits!r}")
        strategy = RecomputeStrategy(recompute_strategy)
        self.tokenizer = tokenizer
        self._recency = settings.get("recency_window_chunks", 8)
        mapped: dict[str, Any] = {
            "host_memory": None if max_cache_bytes is None else int(max_cache_bytes),
            "recompute_strategy": "cacheblend" if strategy is RecomputeStrategy.CACHEBLEND else "selective",
            "recompute_overlap": 0 if strategy is RecomputeStrategy.NONE else recompute_overlap,
            "recompute_ratio": recompute_ratio,
            "cache_type_k": KV_TYPES[kv_cache_bits],
            "cache_type_v": KV_TYPES[kv_cache_bits],
            "kv_cache_dir": disk_cache_dir,
            "device": None if device is None or str(device) == "mps" else str(device),
        }
        if getattr(streaming_config, "residency_mode", "partial_resident") == "partial_resident":
            mapped |= {name: getattr(streaming_config, name, None) for name in ("keep_first_k", "keep_last_k")}
        own = {name: value for name, value in settings.items() if name not in WITHOUT_EFFECT}
        self.engine = Model(getattr(model, "name_or_path", model), **(mapped | own))

    @classmethod
    def from_pretrained(cls, model_name: str | os.PathLike[str], strict: bool = True, **settings: Any) -> KVBoost:
        """A model that cannot be run is refused, whatever `strict` says."""
        return cls(model_name, **settings)

    def warm(self, text: str, position_offset: int = 0) -> WarmResult:
        """The text is found wherever it later stands, so `position_offset` is not needed."""
        tokens = self.engine.warm(text).prompt_tokens
        tail = tokens % CHUNK_TOKENS
        return WarmResult(-(-tokens // CHUNK_TOKENS), tokens, CHUNK_TOKENS, tail == 0, tail)

    warm_chunks = warm

    def generate(
        self,
        prompt: str,
        max_new_tokens: int = 64,
        mode: str = GenerationMode.CHUNK_KV_REUSE,
        temperature: float = 1.0,
        do_sample: bool = False,
        cacheable_prefix_len: int | None = None,
    ) -> GenerationResult:
        """All of a prompt is cached at no further cost, so `cacheable_prefix_len` is not needed."""
        mode = GenerationMode(mode)
        began = time.perf_counter()
        reply = self.engine.generate(prompt, **_options(max_new_tokens, mode, temperature, do_sample))
        return _result(mode, prompt, reply, time.perf_counter() - began)

    def generate_batch(
        self, prompts: Sequence[str], max_new_tokens: int = 64, temperature: float = 1.0, do_sample: bool = False
    ) -> list[GenerationResult]:
        """Times are those of the whole batch."""
        mode = GenerationMode.CHUNK_KV_REUSE
        began = time.perf_counter()
        replies = self.engine.batch(prompts, **_options(max_new_tokens, mode, temperature, do_sample))
        seconds = time.perf_counter() - began
        return [_result(mode, prompt, reply, seconds) for prompt, reply in zip(prompts, replies, strict=True)]

    generate_many = generate_batch

    def cache_stats(self) -> dict[str, float]:
        stats, props = self.engine.stats(), self.engine.props()
        now, totals = stats["now"], stats["totals"]
        paged = props["kv"]["pool_tokens"] < props["live_tokens"]
        budget_mb = props["memory"]["host_bytes" if paged else "pool_bytes"] / 1e6
        used = now["cache_tokens"] / now["live_tokens"]
        approximate = totals["cache_approximate_hits"]
        exact = totals["cache_hits"] - approximate
        lookups = max(1, totals["cache_hits"] + totals["cache_misses"])
        return {
            "hot_chunks": -(-now["cache_tokens"] // CHUNK_TOKENS),
            "hot_memory_mb": used * budget_mb,
            "budget_mb": budget_mb,
            "budget_utilization": used,
            "recency_window_chunks": self._recency,
            "cache_hits": exact,
            "approximate_hits": approximate,
            "cache_misses": totals["cache_misses"],
            "evictions": totals["cache_evictions"],
            "budget_rejections": 0,  # whatever fits the context fits the cache
            "hit_rate": (exact + approximate) / lookups,
            "exact_hit_rate": exact / lookups,
        }

    def reset_cache(self) -> None:
        self.engine.clear_cache()

    def verify_correctness(self, max_new_tokens: int = 32) -> bool:
        """Whether a cached and a cold run write the same greedy text."""
        context = "A tide pool keeps its water when the sea draws back, and what lives in it waits there. " * 8
        prompt = context + "When the sea returns, the"
        self.warm(context)
        cached = self.generate(prompt, max_new_tokens)
        return cached.output_text == self.generate(prompt, max_new_tokens, GenerationMode.BASELINE).output_text


class CPUPagedEngine(KVBoost):
    """The cache is paged on every device, so this only fixes the device."""

    def __init__(self, model: Any, tokenizer: Any = None, **settings: Any) -> None:
        settings["device"] = "cpu"
        super().__init__(model, tokenizer, **settings)

    def paged_stats(self) -> dict[str, float]:
        blocks = self.engine.props()["live_tokens"] // CHUNK_TOKENS
        used = self.cache_stats()["hot_chunks"]
        return {
            "block_size": CHUNK_TOKENS,
            "num_blocks": blocks,
            "used_blocks": used,
            "free_blocks": blocks - used,
            "utilization": used / blocks,
        }


def flash_attention_available() -> bool:
    """Fused attention is built in, on every device."""
    return True


def get_flash_attn_tier() -> str:
    return "tidepool"


def install_flash_attention(model: Any = None) -> int:
    """Returns the number of modules patched. There is nothing to patch."""
    return 0


def _options(max_tokens: int, mode: GenerationMode, temperature: float, do_sample: bool) -> dict[str, Any]:
    return {
        "max_tokens": max_tokens,
        "temperature": temperature if do_sample else 0,
        "top_k": 0,
        "top_p": 1,
        "min_p": 0,
        "repetition_penalty": 1,
        "first_logits": True,
        "exact_only": mode is not GenerationMode.CHUNK_KV_REUSE,
        # A baseline neither reads the cache nor warms it for the run that it is compared with.
        "cache_salt": uuid.uuid4().hex if mode is GenerationMode.BASELINE else "",
    }


def _result(mode: GenerationMode, prompt: str, reply: Reply, seconds: float) -> GenerationResult:
    try:
        logits = importlib.import_module("numpy").asarray(reply.first_logits or [], dtype="float32")
    except ImportError:
        logits = reply.first_logits
    return GenerationResult(
        mode=mode.value,
        prompt=prompt,
        output_text=reply.text,
        generated_tokens=len(reply.tokens),
        ttft_ms=1000 * reply.first_token_seconds,
        total_ms=1000 * seconds,
        tokens_per_sec=len(reply.tokens) / seconds,
        kv_reuse_ratio=reply.cached_tokens / reply.prompt_tokens,
        prompt_tokens=reply.prompt_tokens,
        cached_tokens=reply.cached_tokens,
        first_token_logits=logits,
        exact=reply.exact,
    )
