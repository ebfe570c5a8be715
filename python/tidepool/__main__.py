"""The `tidepool` command, for those who installed the Python package alone."""

import os
import signal
import sys

from tidepool import _core


def main() -> int:
    # Python's own handlers would never get to run.
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    return _core.run_program([os.fsencode(word) for word in sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
