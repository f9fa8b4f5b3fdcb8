"""Shrinks the feed-forward blocks of language models. docs/architecture.md maps the package."""

from .distilling.splicing import splice
from .engine.fitting import distill
from .folder import load_folder, make_saveable
from .healing.training import heal
from .models.loading import load_model
from .models.portable import make_portable
from .models.weights import read_block
from .runtime.block import Block, Form
from .runtime.families import Family, register_family
from .runtime.layers import replace_block
from .shrinking.method import shrink

__all__ = ["distill", "heal", "load_folder", "load_model", "shrink", "splice"]
__all__ += ["Block", "Form", "make_portable", "make_saveable", "read_block", "replace_block"]
__all__ += ["Family", "register_family"]
