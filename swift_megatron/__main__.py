"""`python -m swift_megatron` is the `megatron` command."""

import sys

from swift_megatron.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
