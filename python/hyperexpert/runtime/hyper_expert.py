"""GemmaHyperExpert in PyTorch, and the expert files that it shares with the C++ library.

It needs nothing of ours, so a copy of this one file is enough to run an expert.
"""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

try:  # Where the package is installed, an expert on a CPU runs on its kernels.
    from hyperexpert.ops import generated
    from hyperexpert.ops import linear as linear
except ImportError:
    from torch.nn.functional import linear  # type: ignore[assignment]

    def generated(x: Tensor, z: Tensor, g_u: Tensor, g_v: Tensor, base: Tensor) -> Tensor | None:
        return None


FORMAT_VERSION = 1
NORMALIZE_EPS = 1e-5
FEW_TOKENS = 8  # Below this, the time goes to reading the weights.


def gelu_tanh(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Matrix(nn.Module):
    """One of a generator's two matrices, which adopts its weight with no copy.

    It is no nn.Linear, since tools that wrap those expect a forward of one argument. The weight is
    read in the forward, because that is when accelerate fetches an offloaded one.
    """

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach(), weight.requires_grad)


class Generator(Matrix):
    """g(z) is a matrix for each token, flattened; g(z, v) multiplies v by it, unformed."""

    def forward(self, z: Tensor, v: Tensor | None = None) -> Tensor:
        if v is None:
            return linear(z, self.weight)
        columns = v.shape[1]
        if columns**2 > len(self.weight):  # Few rows, as U has: the weight is [r, d, c].
            if len(z) < FEW_TOKENS or not torch.is_grad_enabled():
                # Forming U reads the weight along its rows, and costs more only in training.
                u = self.forward(z).view(len(z), len(self.weight) // columns, columns)
                return (u @ v[:, :, None])[:, :, 0]
            rows = torch.split(self.weight, columns)
            return torch.stack([(linear(v, g.T) * z).sum(1) for g in rows], 1)
        outer = (v[:, :, None] * z[:, None]).flatten(1)  # The weight is [d, r * c].
        return linear(outer, self.weight.reshape(-1, outer.shape[1]))


class GatedRows(Matrix):
    """A matrix of the gated form, [r * c, d], in which code k owns the rows k, c + k and so on.

    g(x) is x W^T, and g(h, transposed=True) is h W. With `rows` [tokens, n], each token meets only
    those rows, and no others are read.
    """

    def forward(self, x: Tensor, rows: Tensor | None = None, *, transposed: bool = False) -> Tensor:
        in_16_bits = x.is_cpu and x.dtype == self.weight.dtype and x.dtype.itemsize == 2
        if transposed and in_16_bits and len(x) < FEW_TOKENS and not torch.is_grad_enabled():
            # A sum of rows: PyTorch multiplies 16-bit weights slowly in this layout.
            rows = torch.arange(x.shape[1]).expand(x.shape) if rows is None else rows
            return functional.embedding_bag(rows, self.weight, mode="sum", per_sample_weights=x)
        if rows is None:
            return linear(x, self.weight.T if transposed else self.weight)
        chosen = functional.embedding(rows, self.weight)
        return (x[:, None] @ (chosen if transposed else chosen.mT))[:, 0]


# Each form's two matrices, by their names.
MATRICES: dict[str, dict[str, type[Matrix]]] = {
    "reference": {"g_u": Generator, "g_v": Generator},
    "gated": {"gated_u": GatedRows, "gated_v": GatedRows},
}


def largest(z: Tensor, k: int) -> Tensor:
    """Marks each row's k largest values. The lowest index wins a tie, and a NaN is the largest."""
    merit = torch.where(z.isnan(), torch.inf, z.detach())
    least = merit.topk(k, sorted=False).values.amin(1, keepdim=True)
    above, tied = merit > least, merit == least
    return above | (tied & (tied.cumsum(1) <= k - above.sum(1, keepdim=True)))


def generate(x: Tensor, owner: Any, form: str, top_k: int | None) -> Tensor:
    """What the generator of a module, its `enc` and its MATRICES, adds to the rows x [tokens, d].

    With the codes z = gelu(enc(x)), the reference form is V gelu(U x), for U = g_u(z) and
    V = g_v(z). The gated form is the sum of z[k] V_k U_k x over all k, or over the `top_k` largest.
    """
    g_u, g_v = (getattr(owner, name) for name in MATRICES[form])
    z, out = gelu_tanh(owner.enc(x)), None
    x = x.to(z.dtype)
    if form == "reference":
        if not any(g._forward_pre_hooks or g._forward_hooks for g in (g_u, g_v)):
            out = generated(x, z, g_u.weight, g_v.weight, torch.zeros_like(x))
        return g_v(z, gelu_tanh(g_u(z, x))) if out is None else out

    (tokens, c), rows = z.shape, None
    r = len(g_u.weight) // c
    if top_k is not None and top_k < c:
        kept = largest(z, top_k)
        if 4 * tokens * top_k <= c:  # Decoding: copying the chosen rows costs less than all rows.
            codes = kept.to(z.dtype).topk(top_k, sorted=False).indices
            rows = torch.cat([codes + j * c for j in range(r)], 1)
            z = z.gather(1, codes)
        else:
            z = torch.where(kept, z, 0)
    added: Tensor = g_v(g_u(x, rows) * z.repeat(1, r), rows, transposed=True)
    return added


def skipped_parameters(d: int, c: int, r: int, top_k: int | None, **_: object) -> int:
    """Those of the codes that a token does not choose."""
    return 2 * r * d * (c - (top_k or c))


def check_generator(form: str, c: int | None, top_k: int | None) -> None:
    if form not in MATRICES:
        raise ValueError(f"form is '{form}', but must be one of {', '.join(MATRICES)}")
    if top_k is not None and form != "gated":
        raise ValueError(f"top_k is {top_k}, but only the gated form takes one")
    if top_k is not None and not (
        isinstance(top_k, Integral) and top_k is not True and 1 <= top_k <= (c or top_k)
    ):
        raise ValueError(f"top_k is {top_k}, but must be a whole number from 1 to {c or 'c'}")


def _top_k_among(names: Iterable[str]) -> int | None:
    marks = (name.removeprefix("top_k_") for name in names if name.startswith("top_k_"))
    return next(map(int, marks), None)


def generator_options(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The d, c, r, form and top_k that a generator's tensors give by their names and shapes."""
    c, d = tensors["enc.weight"].shape
    gated = "gated_u.weight" in tensors
    r = tensors["gated_u.weight" if gated else "g_u.weight"].numel() // max(c * d, 1)
    top_k = _top_k_among(tensors)
    return {"d": d, "c": c, "r": r, "form": "gated" if gated else "reference", "top_k": top_k}


class GemmaHyperExpert(nn.Module):
    """y = x + base(u) + an expert of low rank that is generated for u: see `generate`.

    u is x or, with `normalize`, x * input_scale brought to an RMS of 1. A fresh expert is the
    identity. It computes in the dtype of its weights and answers in the dtype of x.

    The gated form's matrices are gated_u and gated_v, in place of g_u and g_v, and a `top_k` is
    marked by a buffer such as top_k_64. So a strict load never takes one kind for another.
    """

    g_u: Generator
    g_v: Generator
    input_scale: Tensor | None
    errors: dict[str, float] | None = None  # On held-out tokens, if hyperexpert.distill made it.
    origin: Mapping[str, str] | None = None  # The `layer` and `teacher` that its file names.

    def __init__(
        self,
        d: int,
        c: int,
        r: int,
        b: int,
        *,
        normalize: bool = False,
        form: str = "reference",
        top_k: int | None = None,
    ) -> None:
        super().__init__()
        check_generator(form, c, top_k)
        self.d, self.c, self.r, self.b, self.form = d, c, r, b, form
        self.enc = Linear(d, c)
        sizes = (d, r * c) if form == "gated" else (c, r * d)
        for name, kind in MATRICES[form].items():
            self.add_module(name, kind(Linear(*sizes, bias=False).weight))
        with warnings.catch_warnings():  # With b = 0, these two have nothing to initialise.
            warnings.filterwarnings("ignore", "Initializing zero-element tensors")
            self.b_fc = Linear(d, b)
            self.b_proj = Linear(b, d)
        self.register_buffer("input_scale", torch.ones(d) if normalize else None)
        self.top_k = top_k
        for name, parameter in self.named_parameters():
            if name in ("enc.weight", "g_u.weight", "gated_u.weight", "b_fc.weight"):
                nn.init.normal_(parameter, std=0.02)
            else:
                nn.init.zeros_(parameter)

    @property
    def top_k(self) -> int | None:
        """The codes that a token uses, or None for all. Setting it also changes the file's mark."""
        return _top_k_among(self._buffers)

    @top_k.setter
    def top_k(self, top_k: int | None) -> None:
        check_generator(self.form, self.c, top_k)
        self._buffers.pop(f"top_k_{self.top_k}", None)
        if top_k is not None:
            self.register_buffer(f"top_k_{top_k}", self.enc.weight.new_ones(1))

    def parameters_per_token(self) -> int:
        """Those that one token reads: all but the rows of the codes that it does not choose."""
        unread = skipped_parameters(self.d, self.c, self.r, self.top_k)
        return sum(parameter.numel() for parameter in self.parameters()) - unread

    def base(self, x: Tensor) -> Tensor:
        """The dense branch's share of forward(x): b_proj(gelu(b_fc(u)))."""
        return self._dense(self._branch_input(x)).to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.change(x)

    def change(self, x: Tensor) -> Tensor:
        """What the expert adds to x."""
        u = self._branch_input(x).reshape(-1, self.d)
        out = self._dense(u) + generate(u, self, self.form, self.top_k)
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


def expert_of(tensors: Mapping[str, Tensor]) -> GemmaHyperExpert:
    """The expert that has these tensors, which it adopts with no copy."""
    options, b = generator_options(tensors), len(tensors["b_fc.weight"])
    with torch.device("meta"):
        expert = GemmaHyperExpert(**options, b=b, normalize="input_scale" in tensors)
    expert.load_state_dict(tensors, assign=True)
    return expert


def load_expert(path: str | Path) -> GemmaHyperExpert:
    """The expert in a safetensors file, in the file's dtype, sized by its tensors' shapes."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        if (version := int(metadata.get("format_version", FORMAT_VERSION))) > FORMAT_VERSION:
            raise ValueError(f"its format_version is {version}, newer than {FORMAT_VERSION}")
        state = load_file(path)
        if mark := next((name for name in state if name.startswith("chunk_")), None):
            raise ValueError(
                f"it is chunked ({mark}), and only the C++ library runs chunked experts; "
                "for PyTorch, run distill without --chunk"
            )
        # Copies, so that the expert does not change when its memory-mapped file does.
        expert = expert_of({name: tensor.clone() for name, tensor in state.items()})
    except KeyError as missing:
        raise ValueError(f"{path} is not an expert: it has no tensor {missing}") from missing
    except (SafetensorError, RuntimeError, ValueError) as error:
        raise ValueError(f"cannot read an expert from {path}: {error}") from error
    expert.origin = {key: metadata[key] for key in ("layer", "teacher") if key in metadata}
    return expert


def save_expert(path: str | Path, expert: GemmaHyperExpert) -> None:
    """Writes the state dict, with the sizes and the origin as metadata."""
    check_finite(expert.state_dict(), f"cannot write {path}: the expert")
    sizes = {"d": expert.d, "c": expert.c, "r": expert.r, "b": expert.b}
    metadata = {"format": "pt", "format_version": FORMAT_VERSION, **sizes, **(expert.origin or {})}
    if expert.form == "gated":
        metadata["form"] = expert.form
    if expert.top_k is not None:
        metadata["top_k"] = expert.top_k
    save_tensors(Path(path), expert.state_dict(), {k: str(v) for k, v in metadata.items()})


def check_finite(tensors: Mapping[str, Tensor], owner: str) -> None:
    for name, tensor in tensors.items():
        has_values = tensor.is_floating_point() and tensor.numel() and not tensor.is_meta
        if has_values and not torch.stack(tensor.detach().aminmax()).isfinite().all():
            raise ValueError(f"{owner} has a value in {name} that is not finite")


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
