"""The same as `vsd train`."""

import sys

from vsd_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
