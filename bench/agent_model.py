#!/usr/bin/env python3
"""agent_model.py FILE: write the scripted model for `serve_bench.py agent`. Run it with tools/ on PYTHONPATH.

It reasons, speaks and calls a tool, a byte to a token, so that its replies count the same when they are read again.
"""

import random
import string
import sys

import scripted_gguf

CALL = (
    "\n<function=tool_1>\n<parameter=path>\nsrc/main.c\n</parameter>\n<parameter=line>\n7\n</parameter>\n</function>\n"
)


def main() -> None:
    dice = random.Random(1)
    thought, words = (dice.choices(string.ascii_uppercase, k=count) for count in (150, 50))
    pieces = [*thought, "\n", "</think>", *"\n\n", *words, "\n", "<tool_call>", *CALL, "</tool_call>"]
    scripted_gguf.write(sys.argv[1], pieces, template="xml", context=65536)


if __name__ == "__main__":
    main()
