"""The same as `jaxrl-transfer sweep`."""

import sys

from jaxrl_transfer.cli import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
