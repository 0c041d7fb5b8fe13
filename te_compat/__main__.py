"""``python -m te_compat``, the same as ``te-compat``."""

import sys

from te_compat._src.cli import main

if __name__ == "__main__":
    sys.exit(main())
