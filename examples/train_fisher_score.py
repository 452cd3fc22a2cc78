"""`geoguide train`, for `accelerate launch examples/train_fisher_score.py --help`."""

import sys

from diffusers_geoguide.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
