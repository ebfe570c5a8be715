"""Real models' shapes with random weights, as files for speed benchmarks."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from report import ROOT

SHARPNESS = 2.1  # of attention, at which a random model misses about as many pages as a real one


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=int, default=0, help="fewer layers, for a quick check")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the models' files there, for the next run")


@contextlib.contextmanager
def synthetic(args: argparse.Namespace, shape: str, file_type: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as temporary:
        path = Path(args.keep or temporary, f"{shape}-{file_type}-{args.layers or 'all'}.gguf")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            part = path.with_suffix(".part")
            flags = ["--type", file_type, "--sharpness", str(SHARPNESS), "--layers", str(args.layers)]
            subprocess.run([sys.executable, ROOT / "tools/synth_gguf.py", shape, part, *flags], stdout=2, check=True)
            part.rename(path)
        yield path
