"""Recomputes in PyTorch, from the saved expert, the held-out errors that distill reported."""

import _checkout
from hyperexpert.scripts.check_expert import *
from hyperexpert.scripts.program import run

if __name__ == "__main__":
    run(main)
