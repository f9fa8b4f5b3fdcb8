"""Shrinks the feed-forward blocks of language models.

The names here load on first use, so that the modules which need no compiled engine work without it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .engine import distill
    from .families import Family, register_family
    from .folder import load_folder
    from .healing import heal
    from .shrinking import shrink
    from .splicing import splice

__all__ = ["Family", "distill", "heal", "load_folder", "register_family", "shrink", "splice"]

_HOMES = {
    "Family": "families",
    "distill": "engine",
    "heal": "healing",
    "load_folder": "folder",
    "register_family": "families",
    "shrink": "shrinking",
    "splice": "splicing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hyperexpert' has no attribute '{name}'")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
