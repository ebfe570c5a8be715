"""check_spills.py NVCC ARGUMENT...: compile a CUDA file, and fail if a kernel spills more registers than is known.

The measure is a thread's stack frame, so an array that has left the registers counts too.
"""

import re
import subprocess
import sys
from collections.abc import Iterator

ARCHITECTURES = ("sm_75", "sm_86", "sm_90a")

# Bytes on each of those under CUDA 13.0. All other kernels have none. Raise one only after timing the kernel on a card.
KNOWN_SPILLS = {
    "add_choices": (8, 16, 8),
    "attend_split<512>": (0, 96, 96),
    "attend_wave<256, false>": (152, 120, 128),
    "attend_wave<256, true>": (200, 144, 128),
    "attend_wave<512, false>": (160, 120, 112),
    "attend_wave<512, true>": (176, 104, 96),
    "delta_draft_kernel<32>": (48, 24, 24),
    "delta_draft_kernel<64>": (56, 0, 0),
    "estimate_for_drafts<256>": (8, 16, 24),
    "estimate_for_row<256>": (0, 0, 8),
    "matvec_kernel<1>": (0, 0, 8),
    "matvec_kernel<3>": (0, 0, 8),
    "matvec_kernel<4>": (0, 0, 8),
    "matvec_kernel<6>": (24, 16, 8),
    "matvec_kernel<8>": (40, 48, 0),
    "multiply_group<2>": (0, 0, 24),
    "multiply_group<8>": (0, 0, 88),
    "pack_kernel": (144, 144, 144),
    "persistent_kernel": (96, 96, 8),
    "row_product_kernel<1, false>": (72, 32, 48),
    "row_product_kernel<2, true>": (40, 32, 48),
    "row_product_kernel<3, true>": (56, 56, 56),
    "scan_kernel": (16, 0, 8),
    "sum_chunk_masses<256>": (16, 16, 88),
    "sum_chunk_masses<512>": (0, 0, 88),
}

# An edit that changes no arithmetic can still move a few registers.
SLACK_BYTES = 32

FRAME = re.compile(r"Compiling entry function '(.+)' for '(\w+)'\n.*\n +(\d+) bytes stack frame")
STATISTICS = re.compile(r"^(ptxas info|\s+\d+ bytes stack frame).*\n", re.MULTILINE)


def short_name(signature: str) -> str:
    """Such as `attend_split<512>`: without namespaces, parameters, or templates as arguments."""
    name = re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", signature)
    return re.sub(r", \w+<.*> ", "", name[: name.rindex("(")])


def new_spills(statistics: str) -> Iterator[str]:
    for signature, architecture, frame in FRAME.findall(statistics):
        if architecture not in ARCHITECTURES:
            continue
        kernel = short_name(signature)
        known = KNOWN_SPILLS[kernel][ARCHITECTURES.index(architecture)] if kernel in KNOWN_SPILLS else 0
        if int(frame) > known + SLACK_BYTES:
            yield f"error: {kernel} spills {frame} bytes on {architecture}, and scripts/check_spills.py lists {known}"


def main() -> int:
    nvcc = subprocess.run([*sys.argv[1:], "--resource-usage"], stderr=subprocess.PIPE, text=True, check=False)
    sys.stderr.write(STATISTICS.sub("", nvcc.stderr))
    errors = list(new_spills(subprocess.check_output(["c++filt"], input=nvcc.stderr, text=True)))
    for error in errors:
        print(error, file=sys.stderr)
    return nvcc.returncode or (1 if errors else 0)


if __name__ == "__main__":
    sys.exit(main())
