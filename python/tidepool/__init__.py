"""Run a language model over a long context, and never process the same text twice."""

from tidepool.kvboost import (
    CPUPagedEngine,
    GenerationMode,
    GenerationResult,
    KVBoost,
    RecomputeStrategy,
    WarmResult,
    flash_attention_available,
    get_flash_attn_tier,
    install_flash_attention,
)
from tidepool.model import Model, Reply, Stream, ToolCall, load

__all__ = [
    "CPUPagedEngine",
    "GenerationMode",
    "GenerationResult",
    "KVBoost",
    "Model",
    "RecomputeStrategy",
    "Reply",
    "Stream",
    "ToolCall",
    "WarmResult",
    "flash_attention_available",
    "get_flash_attn_tier",
    "install_flash_attention",
    "load",
]
