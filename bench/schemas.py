#!/usr/bin/env python3
"""Measure structured output on a seeded sample of JSONSchemaBench, with the `jsonschema` package as the judge.

    bench/schemas.py jsonschemabench/data --examples jsonschemabench/maskbench/data --model MODEL

For each schema, a random writer makes some replies under the masks, and tries to write each valid and invalid example.
Only the model's tokenizer is used.
"""

import argparse
import json
import random
import subprocess
from collections import Counter
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np

import report
from report import Row

RANDOM, VALID, INVALID = "random replies", "valid examples", "tries at invalid examples"
BROKEN = "schemas with a complete reply that is invalid"


def cases_of(path: Path, examples: Path | None, replies: int) -> list[tuple[str, str]]:
    """The kind of each reply, and the text that the writer tries for."""
    file = examples / f"{path.parent.name}---{path.name}" if examples else None
    tests = json.loads(file.read_text()).get("tests", []) if file and file.exists() else []
    return [(RANDOM, "")] * replies + [
        (VALID if test["valid"] else INVALID, json.dumps(test["data"], ensure_ascii=False)) for test in tests
    ]


def is_valid(schema: Any, text: str) -> bool:
    try:
        return bool(jsonschema.validators.validator_for(schema)(schema).is_valid(json.loads(text)))
    except json.JSONDecodeError:
        return False


def tally(schema: Any, cases: list[tuple[str, str]], replies: list[dict[str, Any]]) -> Counter[str]:
    counts = Counter({"schemas accepted": 1})
    for (kind, _), reply in zip(cases, replies, strict=True):
        counts[kind] += 1
        if kind == VALID:
            counts[f"{kind} written as they are"] += reply["followed"] and reply["complete"]
        else:
            counts[f"{kind} that end as complete"] += reply["complete"]
        if reply["complete"] and not is_valid(schema, reply["value"]):
            counts[BROKEN] = 1
    return counts


def percentiles(name: str, microseconds: list[float]) -> dict[str, float]:
    points = {"median": 50, "99th percentile": 99, "longest": 100} if microseconds else {}
    return {f"{name}, {point}, µs": float(np.percentile(microseconds, share)) for point, share in points.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemas", type=Path, help="a folder of sets, each a folder of schemas")
    parser.add_argument("--model", required=True)
    parser.add_argument("--examples", type=Path, help="MaskBench's folder of examples")
    parser.add_argument("--sample", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replies", type=int, default=3, help="random ones for each schema")
    parser.add_argument("--program", default="build/schema_bench")
    report.add_flags(parser)
    args = parser.parse_args()

    paths = random.Random(args.seed).sample(sorted(args.schemas.glob("*/*.json")), args.sample)
    schemas = [json.loads(path.read_text()) for path in paths]
    cases = [cases_of(path, args.examples, args.replies) for path in paths]
    jobs = [
        {"schema": json.dumps(schema, separators=(",", ":")), "wanted": [text for _, text in own]}
        for schema, own in zip(schemas, cases, strict=True)
    ]
    lines = "\n".join(map(json.dumps, jobs)).encode()
    output = subprocess.run([args.program, args.model], input=lines, stdout=subprocess.PIPE, check=True).stdout

    counts = Counter({BROKEN: 0})
    compiles, masks = [], []
    for path, schema, own, result in zip(paths, schemas, cases, map(json.loads, output.splitlines()), strict=True):
        if "refused" in result:
            print(f"{path}: {result['refused']}")
            continue
        found = tally(schema, own, result["replies"])
        if found[BROKEN]:
            print(f"{path}: a complete reply is invalid")
        counts.update(found)
        compiles.append(result["compile_us"])
        masks += [time for reply in result["replies"] for time in reply["mask_us"]]
    times = percentiles("compile time", compiles) | percentiles("mask time for a token", masks)
    rows: list[Row] = [{"Measure": name, "Result": value} for name, value in [*sorted(counts.items()), *times.items()]]
    report.publish(
        args, "schemas", rows, hardware=report.processor(), model=f"the tokenizer of {Path(args.model).name}"
    )


if __name__ == "__main__":
    main()
