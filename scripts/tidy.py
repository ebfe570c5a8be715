"""tidy.py BUILD_DIR [FILE...]: run clang-tidy on every .cpp file of a configured build, or on the files given."""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = {ROOT / name for name in ("bench", "python", "src", "tests")}


def our_sources(unit: Path) -> set[Path]:
    """The project's .cpp files in a translation unit, which is one file or a batch that CMake wrote."""
    is_batch = unit.parent.name == "Unity"
    files = re.findall(r'^#include "(.*)"', unit.read_text(), re.MULTILINE) if is_batch else [unit]
    paths = (Path(file).resolve() for file in files)
    return {path for path in paths if path.suffix == ".cpp" and FOLDERS.intersection(path.parents)}


def is_clean(database: str, unit: str) -> bool:
    # The compiler has reported its own warnings; clang's differ, and would hold up GCC's users.
    # Templates that a file does not use, which are most of the libraries', need not be parsed.
    options = ["--extra-arg=-w", "--extra-arg=-fdelayed-template-parsing", f"--config-file={ROOT / '.clang-tidy'}"]
    command = ["clang-tidy", "--quiet", *options, "-p", database, unit]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    print(result.stdout + (result.stderr if result.returncode else ""), end="", flush=True)
    return result.returncode == 0


def main() -> int:
    build, *chosen = sys.argv[1:]
    entries = json.loads(Path(build, "compile_commands.json").read_text())
    # A file that is compiled once per instruction set is checked once, as the last and widest.
    commands = {entry["file"]: entry for entry in entries}
    sources = {unit: our_sources(Path(unit)) for unit in commands}
    known = set().union(*sources.values())
    wanted = {Path(file).resolve() for file in chosen} or known
    if unknown := wanted - known:
        sys.exit(f"tidy.py: {min(unknown)} is not a .cpp file of the build in {build}")
    units = sorted(unit for unit in commands if sources[unit] & wanted)
    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(list(commands.values())))
        results = list(pool.map(partial(is_clean, database), units))
    print(f"clang-tidy: {sum(results)} of {len(results)} translation units clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
