"""Replaces the feed-forward blocks of a transformers model by trained experts."""

import _checkout
from hyperexpert.layers import block_replaced
from hyperexpert.splicing import *
