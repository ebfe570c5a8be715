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


def examples_of(path: Path, folder: Path | None) -> list[Any]:
    file = folder / f"{path.parent.name}---{path.name}" if folder else None
    return [test["data"] for test in json.loads(file.read_text()).get("tests", [])] if file and file.exists() else []


def is_valid(schema: Any, text: str) -> bool:
    try:
        return bool(jsonschema.validators.validator_for(schema)(schema).is_valid(json.loads(text)))
    except json.JSONDecodeError:
        return False


def tally(schema: Any, wanted: list[str], replies: list[dict[str, Any]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for text, reply in zip(wanted, replies):
        kind = "random replies" if not text else "valid examples" if is_valid(schema, text) else "invalid examples"
        counts[kind] += 1
        counts[f"{kind} that end as complete"] += reply["complete"]
        if kind == "valid examples":
            counts["valid examples not written as they are"] += not (reply["followed"] and reply["complete"])
        if reply["complete"] and not is_valid(schema, reply["value"]):
            counts["schemas with a complete reply that is invalid"] = 1
    return counts


def spread(values: list[float]) -> str:
    median, high, highest = np.percentile(values, [50, 99, 100])
    return f"mean {np.mean(values):.0f}, median {median:.0f}, 99th percentile {high:.0f}, most {highest:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemas", type=Path, help="a folder of sets, each a folder of schemas")
    parser.add_argument("--model", required=True)
    parser.add_argument("--examples", type=Path, help="MaskBench's folder of examples")
    parser.add_argument("--sample", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replies", type=int, default=3, help="random ones for each schema")
    parser.add_argument("--program", default="build/schema_bench")
    args = parser.parse_args()

    paths = random.Random(args.seed).sample(sorted(args.schemas.glob("*/*.json")), args.sample)
    schemas = [json.loads(path.read_text()) for path in paths]
    wanted = [
        [json.dumps(example, ensure_ascii=False) for example in examples_of(path, args.examples)] + [""] * args.replies
        for path in paths
    ]
    jobs = [{"schema": json.dumps(s, separators=(",", ":")), "wanted": texts} for s, texts in zip(schemas, wanted)]
    lines = "\n".join(map(json.dumps, jobs)).encode()
    output = subprocess.run([args.program, args.model], input=lines, stdout=subprocess.PIPE, check=True).stdout

    counts = Counter({"schemas with a complete reply that is invalid": 0})
    compiles, masks = [], []
    for path, schema, texts, result in zip(paths, schemas, wanted, map(json.loads, output.splitlines())):
        if "refused" in result:
            print(f"{path}: {result['refused']}")
            continue
        own = tally(schema, texts, result["replies"])
        if own["schemas with a complete reply that is invalid"]:
            print(f"{path}: a complete reply is invalid")
        counts.update(own + Counter({"schemas accepted": 1}))
        compiles.append(result["compile_us"])
        masks += [time for reply in result["replies"] for time in reply["mask_us"]]
    for name, count in sorted(counts.items()):
        print(f"{count:7} {name}")
    print(f"compile, in microseconds: {spread(compiles)}")
    if masks:
        print(f"mask for a token of an example, in microseconds: {spread(masks)}")


if __name__ == "__main__":
    main()
