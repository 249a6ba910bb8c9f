"""The `atca` command, for those who installed the Python package."""

import signal
import sys

from atca import _native

COMMAND = (sys.executable, "-m", "atca")


def main() -> None:
    # The command handles Ctrl-C itself.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.command(["atca", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
