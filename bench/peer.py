"""llama.cpp's benchmarks, under the settings that suit it best on a GPU."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import report

BEST_SETTINGS = ("-fa", 1, "-ub", 2048)


def listed(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """In tokens per second."""

    prefill: dict[int, float]  # by the prompt's length
    decode: dict[int, float]  # by depth
    hardware: str


@dataclass(frozen=True, kw_only=True)
class Peer:
    llama_bench: Path  # llama-batched-bench lies beside it
    model: Path
    kv_type: str = "q8_0"

    def flags(self) -> tuple[object, ...]:
        return ("-m", self.model, *BEST_SETTINGS, "-ctk", self.kv_type, "-ctv", self.kv_type)

    def speeds(
        self, *, decode: int, repetitions: int, prompts: Sequence[int] = (0,), depths: Sequence[int] = (0,)
    ) -> Speeds:
        """Of one stream. Each depth is filled from empty."""
        sizes = ("-p", listed(prompts), "-n", decode, "-d", listed(depths), "-r", repetitions)
        tests = report.run_json(self.llama_bench, *self.flags(), *sizes, "-o", "json")
        return Speeds(
            prefill={test["n_prompt"]: test["avg_ts"] for test in tests if test["n_prompt"]},
            decode={test["n_depth"]: test["avg_ts"] for test in tests if test["n_gen"]},
            hardware=tests[0]["gpu_info"] or tests[0]["cpu_info"],
        )

    def streams(self, counts: Sequence[int], *, prompt: int, decode: int) -> dict[int, float]:
        """The decode speed of so many streams in all."""
        sizes = ("-npp", prompt, "-ntg", decode, "-npl", listed(counts), "-c", max(counts) * (prompt + decode))
        program = self.llama_bench.with_name("llama-batched-bench")
        lines = report.run(program, *self.flags(), *sizes, "--output-format", "jsonl").splitlines()
        return {test["pl"]: test["speed_tg"] for test in (json.loads(line) for line in lines if line.startswith("{"))}
