"""Lets the files here import the package from this checkout, where it is not installed."""

import sys
from pathlib import Path

import hyper_expert

sys.path.append(str(Path(__file__).resolve().parents[2] / "python"))
# hyper_expert.py is a link into the package. As one module, it defines its class once.
sys.modules.setdefault("hyperexpert.hyper_expert", hyper_expert)
