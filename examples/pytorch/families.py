"""Where the feed-forward block lies in each family of Hugging Face models."""

import _checkout
from hyperexpert.families import *
