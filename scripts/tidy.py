"""tidy.py BUILD_DIR [FILE...]: run clang-tidy on every .cpp file of a configured build, or on the files given."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path


def is_ours(source: Path, build: Path) -> bool:
    return source.suffix == ".cpp" and "site-packages" not in source.parts and build.resolve() not in source.parents


def is_clean(database: str, source: str) -> bool:
    # The compiler has reported its own warnings; clang's differ, and would hold up GCC's users.
    # Templates that a file does not use, which are most of the libraries', need not be parsed.
    options = ["--extra-arg=-w", "--extra-arg=-fdelayed-template-parsing"]
    command = ["clang-tidy", "--quiet", *options, "-p", database, source]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    print(result.stdout + (result.stderr if result.returncode else ""), end="", flush=True)
    return result.returncode == 0


def main() -> int:
    build, *chosen = sys.argv[1:]
    entries = json.loads(Path(build, "compile_commands.json").read_text())
    # A file that is compiled once per instruction set is checked once, as the last and widest.
    commands = {entry["file"]: entry for entry in entries if is_ours(Path(entry["file"]), Path(build))}
    sources = chosen or sorted(commands)
    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(list(commands.values())))
        results = list(pool.map(partial(is_clean, database), sources))
    print(f"clang-tidy: {sum(results)} of {len(results)} files clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
