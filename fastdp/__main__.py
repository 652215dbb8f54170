"""`python -m fastdp`, which is also how torchrun starts the command."""

import sys

from fastdp.cli import main

if __name__ == "__main__":
    sys.exit(main())
