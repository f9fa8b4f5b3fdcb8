"""Loads a Hugging Face model, and cuts a text into batches of its tokens."""

import _checkout
from hyperexpert.scripts.inputs import *
from hyperexpert.teacher import *
from hyperexpert.text import DEFAULT_CONTEXT, tokenize
