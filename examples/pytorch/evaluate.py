"""Prints what replacing a Hugging Face model's blocks by experts costs, on held-out text."""

import _checkout
from hyperexpert.scripts.evaluate import *
from hyperexpert.scripts.program import run

if __name__ == "__main__":
    run(main)
