#!/usr/bin/env python3
"""Report what `tidepool bench -f` compares on a text: drafting against plain decoding, or compression against none.

with_text.py --model KIND speculation -- build/tidepool bench MODEL -f FILE
with_text.py --model KIND compression-speed -- build/tidepool bench MODEL -f FILE --prefill-compression always
"""

import argparse
from typing import Any

import report
from report import Row


def speculation(result: Any) -> list[Row]:
    drafted, plain = result["decode_tok_s"], result["plain_decode_tok_s"]
    return [
        {"Decoding": "plain", "Tokens a step": 1, "Speed, tok/s": plain},
        {"Decoding": "drafted", "Tokens a step": result["tokens_per_step"], "Speed, tok/s": drafted},
    ]


def compression_speed(result: Any) -> list[Row]:
    if result["compression"] is None:
        raise SystemExit("nothing was compressed; give a longer text, and --prefill-compression always")
    prefill = f"Prefill of {result['prompt_tokens']:,} tokens"
    kept = result["compression"]["kept_tokens"] / result["compression"]["original_tokens"]
    return [
        {prefill: "exact", "First token, s": result["exact_first_token_s"]},
        {prefill: f"compressed to {kept:.2f}", "First token, s": result["first_token_s"]},
    ]


COMPARISONS = {"speculation": speculation, "compression-speed": compression_speed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparison", choices=COMPARISONS)
    parser.add_argument("--model", required=True, help="the model and its kind, for the report")
    parser.add_argument("--name", help="for --save; by default the comparison's")
    parser.add_argument("command", nargs="+", help="after --")
    report.add_flags(parser)
    args = parser.parse_args()
    result = report.run_json(*args.command, "--json")
    hardware = report.hardware(result["device"])
    report.publish(
        args, args.name or args.comparison, COMPARISONS[args.comparison](result), hardware=hardware, model=args.model
    )


if __name__ == "__main__":
    main()
