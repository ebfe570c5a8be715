"""Make a running program's allocations, thread starts and disk calls fail, through tests/faults/inject.cpp."""

import ctypes
import mmap
import os
from pathlib import Path

KINDS = ("allocation", "thread", "disk")


class Control(ctypes.Structure):
    _fields_ = (
        ("countdown", ctypes.c_int64 * len(KINDS)),
        ("site_frames", ctypes.c_int64),
        ("injected", ctypes.c_int64 * len(KINDS)),
        ("has_failed", ctypes.c_bool * (1 << 20)),
    )


class Faults:
    """For the programs that start with its `environment`. Each fault writes its stack to their standard error."""

    def __init__(self, build: Path, folder: Path) -> None:
        library, path = build.resolve() / "tests/libinject_faults.so", folder / "faults"
        if not library.exists():
            raise FileNotFoundError(f"{library} is missing; run make build-all")
        path.write_bytes(bytes(Control()))
        with path.open("r+b") as file:
            self._control = Control.from_buffer(mmap.mmap(file.fileno(), 0))
        self.environment = os.environ | {"LD_PRELOAD": str(library), "TIDEPOOL_FAULTS": str(path)}

    def fail_call(self, kind: str, number: int) -> None:
        """The next call of that kind is number 1."""
        self._control.site_frames = 0
        self._control.countdown[KINDS.index(kind)] = number

    def fail_new_site(self, kind: str, frames: int) -> None:
        """Fails the next call of that kind whose innermost frames are unlike those of all that have failed."""
        self._control.site_frames = frames
        self._control.countdown[KINDS.index(kind)] = 1

    def pending(self) -> bool:
        return any(left > 0 for left in self._control.countdown)

    def cancel(self) -> None:
        self._control.countdown[:] = [0] * len(KINDS)

    def injected(self, kind: str | None = None) -> int:
        return int(self._control.injected[KINDS.index(kind)] if kind else sum(self._control.injected))
