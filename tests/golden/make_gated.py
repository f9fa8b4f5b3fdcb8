"""Writes gated.safetensors for tests/nn/gated_expert.cpp: `python make_gated.py [DIR]`.

The expected values come from the definition, a token and a code at a time, in float64. Inputs and
weights are exact in bf16. The codes take a few values only, so most choices meet a tie.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

TOKENS, D, C, R = 11, 10, 13, 5
TOP_KS = (1, 3, 9, C)


def gated(x: Tensor, z: Tensor, u: Tensor, v: Tensor, top_k: int) -> Tensor:
    down, up = u.view(R, C, D), v.view(R, C, D)
    rows = []
    for token, codes in zip(x, z, strict=True):
        chosen = codes.argsort(descending=True, stable=True)[:top_k]
        terms = [codes[k] * (up[:, k].T @ (down[:, k] @ token)) for k in chosen]
        rows.append(torch.stack(terms).sum(0))
    return torch.stack(rows)


def main(folder: Path) -> None:
    torch.manual_seed(0)
    shapes = {"x": (TOKENS, D), "u": (R * C, D), "v": (R * C, D), "dy": (TOKENS, D)}
    tensors = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    tensors["z"] = (torch.randn(TOKENS, C) * 2).round().bfloat16() / 2
    inputs = [tensors[name].double().requires_grad_() for name in "xzuv"]
    for top_k in TOP_KS:
        x, z, u, v = inputs
        y = gated(x, z, u, v, top_k)
        tensors[f"{top_k}.y"] = y.detach()
        gradients = torch.autograd.grad(y, inputs, tensors["dy"].double())
        tensors |= {f"{top_k}.d{name}": g for name, g in zip("xzuv", gradients, strict=True)}
    save_file(tensors, folder / "gated.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
