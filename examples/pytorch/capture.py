"""Caches the inputs and outputs of a Hugging Face model's feed-forward blocks, for distill."""

import _checkout
from hyperexpert.scripts.capture import *
from hyperexpert.scripts.program import run

if __name__ == "__main__":
    run(main)
