"""`spatialcontext distill` as a target for `accelerate launch`."""

import sys

from spatialcontext.cli.main import main

if __name__ == "__main__":
    main(["distill", *sys.argv[1:]])
