"""rewrite_shared.py SOURCE COPY: copy a CUDA file, so that its shared memory comes from the emulator.

No macro can make a declaration refer to the memory of whichever block is running. Nothing else changes, and every line
keeps its file name and number.
"""

import re
import sys
from pathlib import Path

DYNAMIC = re.compile(r"extern __shared__ (?:__align__\(\d+\) )?(?P<type>\S+) (?P<name>\w+)\[\];")
STATIC = re.compile(r"__shared__ (?:(?:__align__|alignas)\((?P<alignment>\d+)\) )?(?P<type>\S+) (?P<declarators>.+?);")


def dynamic_shared(found: re.Match[str]) -> str:
    return f"auto* const {found['name']} = tidepool::emulator::dynamic_shared<{found['type']}>();"


def static_shared(found: re.Match[str]) -> str:
    """Wraps each variable in a type of its own, by which the emulator tells it from all others."""
    alignment = f"alignas({found['alignment']}) " if found["alignment"] else ""
    statements = []
    for declarator in found["declarators"].split(", "):
        name = declarator.partition("[")[0]
        statements.append(f"struct {alignment}Shared_{name} {{ {found['type']} {declarator}; }};")
        statements.append(f"auto& {name} = tidepool::emulator::static_shared<Shared_{name}>().{name};")
    return " ".join(statements)


def main() -> None:
    source, copy = map(Path, sys.argv[1:])
    text = STATIC.sub(static_shared, DYNAMIC.sub(dynamic_shared, source.read_text()))
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_text(f'#line 1 "{source}"\n{text}')


if __name__ == "__main__":
    main()
