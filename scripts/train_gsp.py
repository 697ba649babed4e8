"""`spatialcontext train detector` as a target for `accelerate launch`."""

import sys

from spatialcontext.cli.main import main

if __name__ == "__main__":
    main(["train", "detector", *sys.argv[1:]])
