"""GemmaHyperExpert in PyTorch, and the expert files that it shares with the C++ library.

It needs nothing of ours, so a copy of this one file is enough to run an expert.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

try:  # Where the package is installed, an expert on a CPU runs on its kernels.
    from hyperexpert.ops import generated, linear
except ImportError:
    from torch.nn.functional import linear  # type: ignore[assignment]

    def generated(x: Tensor, z: Tensor, g_u: Tensor, g_v: Tensor, base: Tensor) -> Tensor | None:
        return None


FORMAT_VERSION = 1
NORMALIZE_EPS = 1e-5


def gelu_tanh(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Generator(Linear):
    """g(z) is a matrix for each token, flattened; g(z, v) multiplies v by it, unformed."""

    def forward(self, z: Tensor, v: Tensor | None = None) -> Tensor:
        if v is None:
            return super().forward(z)
        columns = v.shape[1]
        if columns**2 > self.out_features:  # Few rows, as U has: the weight is [r, d, c].
            rows = torch.split(self.weight, columns)
            return torch.stack([(linear(v, g.T) * z).sum(1) for g in rows], 1)
        outer = (v[:, :, None] * z[:, None]).flatten(1)  # The weight is [d, r * c].
        return linear(outer, self.weight.reshape(-1, outer.shape[1]))


class GemmaHyperExpert(nn.Module):
    """y = x + base(u) + V gelu(U u), with U [r, d] and V [d, r] generated from gelu(enc(u)).

    u is x or, with `normalize`, x * input_scale brought to an RMS of 1. A fresh expert is the
    identity. It computes in the dtype of its weights and answers in the dtype of x.
    """

    input_scale: Tensor | None

    def __init__(self, d: int, c: int, r: int, b: int, *, normalize: bool = False) -> None:
        super().__init__()
        self.d, self.c, self.r, self.b = d, c, r, b
        self.enc = Linear(d, c)
        self.g_u = Generator(c, r * d, bias=False)
        self.g_v = Generator(c, d * r, bias=False)
        self.b_fc = Linear(d, b)
        self.b_proj = Linear(b, d)
        self.register_buffer("input_scale", torch.ones(d) if normalize else None)
        for name, parameter in self.named_parameters():
            if name in ("enc.weight", "g_u.weight", "b_fc.weight"):
                nn.init.normal_(parameter, std=0.02)
            else:
                nn.init.zeros_(parameter)

    def base(self, x: Tensor) -> Tensor:
        """The dense branch's share of forward(x): b_proj(gelu(b_fc(u)))."""
        return self._dense(self._branch_input(x)).to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.change(x)

    def change(self, x: Tensor) -> Tensor:
        """What the expert adds to x."""
        u = self._branch_input(x).reshape(-1, self.d)
        z, base = gelu_tanh(self.enc(u)), self._dense(u)
        hooked = any(g._forward_pre_hooks or g._forward_hooks for g in (self.g_u, self.g_v))
        out = None if hooked else generated(u, z, self.g_u.weight, self.g_v.weight, base)
        if out is None:
            out = base + self.g_v(z, gelu_tanh(self.g_u(z, u)))
        return out.view(x.shape).to(x.dtype)

    def _dense(self, u: Tensor) -> Tensor:
        out: Tensor = self.b_proj(gelu_tanh(self.b_fc(u)))
        return out

    def _branch_input(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.d,):
            raise ValueError(f"the expert has d = {self.d}, but x has shape {list(x.shape)}")
        if self.input_scale is not None:
            # At least fp32: the squares of real activations overflow fp16.
            scaled = x.to(torch.promote_types(x.dtype, torch.float32)) * self.input_scale
            x = functional.rms_norm(scaled, (self.d,), eps=NORMALIZE_EPS)
        return x.to(self.enc.weight.dtype)


def load_expert(path: str | Path) -> GemmaHyperExpert:
    """The expert in a safetensors file, in the file's dtype, sized by its tensors' shapes."""
    try:
        with safe_open(path, "pt") as file:
            version = int((file.metadata() or {}).get("format_version", FORMAT_VERSION))
        if version > FORMAT_VERSION:
            raise ValueError(f"its format_version is {version}, newer than {FORMAT_VERSION}")
        state = load_file(path)
        if mark := next((name for name in state if name.startswith("chunk_")), None):
            raise ValueError(
                f"it is chunked ({mark}), and only the C++ library runs chunked experts; "
                "for PyTorch, run distill without --chunk"
            )
        c, d = state["enc.weight"].shape
        r, b = len(state["g_u.weight"]) // d, len(state["b_fc.weight"])
        with torch.device("meta"):
            expert = GemmaHyperExpert(d, c, r, b, normalize="input_scale" in state)
        # Copies, so that the expert does not change when its memory-mapped file does.
        expert.load_state_dict({name: t.clone() for name, t in state.items()}, assign=True)
    except KeyError as missing:
        raise ValueError(f"{path} is not an expert: it has no tensor {missing}") from missing
    except (SafetensorError, RuntimeError, ValueError) as error:
        raise ValueError(f"cannot read an expert from {path}: {error}") from error
    return expert


def save_expert(path: str | Path, expert: GemmaHyperExpert) -> None:
    """Writes the state dict, with the sizes as metadata."""
    sizes = {"d": expert.d, "c": expert.c, "r": expert.r, "b": expert.b}
    metadata = {"format": "pt", "format_version": FORMAT_VERSION, **sizes}
    save_tensors(Path(path), expert.state_dict(), {k: str(v) for k, v in metadata.items()})


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Writes a safetensors file atomically: readers see all of it or none."""
    with atomic_path(path) as partial:
        save_file(tensors, partial, metadata)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` once it is whole and on the disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        partial.unlink(missing_ok=True)
        partial.touch()
        mode = partial.stat().st_mode  # The umask's choice, which safetensors would make 0600.
        yield partial
        partial.chmod(mode)
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    except (OSError, SafetensorError) as error:
        raise OSError(f"cannot write {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    if os.name != "posix":  # Windows syncs neither a folder nor a file that is open for reading.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
