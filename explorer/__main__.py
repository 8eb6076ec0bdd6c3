"""`python -m explorer` is `compile-explorer`, in the form that `torchrun -m` takes."""

import sys

from explorer.cli import main

if __name__ == "__main__":
    sys.exit(main())
