"""What the programs here share: flags and error reporting."""

import _checkout
from hyperexpert.scripts.program import *
