"""The `tailrace` command."""

import signal
import sys

from . import _native


def main() -> int:
    # The command watches for Ctrl-C itself.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["tailrace", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
