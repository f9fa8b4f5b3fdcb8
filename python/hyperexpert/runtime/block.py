"""One module for the feed-forward block of any family, be it a teacher's or a student's.

Model folders carry a copy of this file, so it needs no package of ours. A weight is read only in
the forward of the module that owns it, because that is when accelerate fetches an offloaded one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .hyper_expert import (
    MATRICES,
    check_generator,
    generate,
    generator_options,
    linear,
    skipped_parameters,
)

GENERATOR_EPS = 1e-5
CLAMP_LIMIT, CLAMP_SHARPNESS = 7.0, 1.702

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
PROJECTIONS, STOCK_SUFFIX = ("gate", "up", "down"), "_proj"
PRE_NORMS = ("norm", "router_norm", "routed_norm")
POST_NORMS = ("base_post_norm", "routed_post_norm", "post_norm")


@dataclass(frozen=True)
class Form:
    """What a block's tensors do not say."""

    d: int
    norm: str = "rms"  # Of the input: "rms", "layer" or "none". Every other norm is RMS.
    eps: float = 1e-6
    norm_offset: float = 0.0  # Each norm scales by norm_offset + weight.
    activation: str = "silu"  # One of ACTIVATIONS, or "clamped_silu".
    multiplier: float = 1.0
    top_k: int = 0  # Routed experts for a token; 0 in a dense block.
    scores: str = "softmax"  # Or "sigmoid".
    renormalize: bool = False  # Whether the top_k weights are made to sum to 1.
    routed_scale: float = 1.0
    groups: int = 1  # The experts lie in equal groups, in order,
    top_groups: int = 1  # and a token chooses within this many,
    group_best: int = 1  # ranked by the sum of this many of their best scores.

    def __post_init__(self) -> None:
        choices = {
            "norm": ("rms", "layer", "none"),
            "activation": (*ACTIVATIONS, "clamped_silu"),
            "scores": ("softmax", "sigmoid"),
        }
        for name, known in choices.items():
            if (value := getattr(self, name)) not in known:
                raise ValueError(f"a block's {name} is one of {', '.join(known)}, not '{value}'")


def _wide(x: Tensor) -> Tensor:
    """At least fp32: the squares of real activations overflow fp16."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _within(tensors: dict[str, Tensor], part: str) -> dict[str, Tensor]:
    prefix = part + "."
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def _parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), tensor.requires_grad)


def _optional(tensors: dict[str, Tensor], name: str) -> nn.Parameter | None:
    return _parameter(tensors[name]) if name in tensors else None


class Projection(nn.Linear):
    """x W^T + b, in the dtype of W [out, in]."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        nn.Module.__init__(self)  # nn.Linear's own would make and fill new weights.
        self.weight = _parameter(tensors["weight"])
        self.register_parameter("bias", _optional(tensors, "bias"))
        self.out_features, self.in_features = self.weight.shape

    def forward(self, input: Tensor) -> Tensor:
        return linear(input.to(self.weight.dtype), self.weight, self.bias)


class Norm(nn.Module):
    def __init__(self, form: Form, tensors: dict[str, Tensor], *, centred: bool) -> None:
        super().__init__()
        self.form, self.centred = form, centred
        self.weight, self.bias = _optional(tensors, "weight"), _optional(tensors, "bias")

    def forward(self, x: Tensor) -> Tensor:
        normalize = functional.layer_norm if self.centred else functional.rms_norm
        u: Tensor = normalize(_wide(x), (self.form.d,), eps=self.form.eps)
        if self.weight is not None:
            u = u * (self.form.norm_offset + _wide(self.weight))
        return (u if self.bias is None else u + self.bias).to(x.dtype)


class Mlp(nn.Module):
    """down(act(gate u) * up u), or down(act(up u)) without a gate.

    Files and the engine call its matrices gate, up and down. In a finished model they are
    gate_proj, up_proj and down_proj, which are the names that LoRA and quantizers look for.
    """

    suffix = ""

    def __init__(self, form: Form, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.activation = form.activation
        gated = "gate.weight" in tensors or form.activation == "clamped_silu"
        self.gate = Projection(_within(tensors, "gate")) if gated else None
        self.up = Projection(_within(tensors, "up"))
        self.down = Projection(_within(tensors, "down"))

    def rename(self, suffix: str) -> None:
        for part in PROJECTIONS:
            if (module := getattr(self, part)) is not None:
                delattr(self, part + self.suffix)
                self._modules[part + suffix] = module
        self.suffix = suffix

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name + self.suffix if name in PROJECTIONS else name)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        """load_state_dict takes a file's names too, as when a trainer resumes."""
        for part, kind in product(PROJECTIONS, ("weight", "bias")):
            if (stored := f"{prefix}{part}.{kind}") in state:
                state[f"{prefix}{part}{self.suffix}.{kind}"] = state.pop(stored)
        super()._load_from_state_dict(state, prefix, *others)

    def hidden(self, u: Tensor) -> Tensor:
        up: Tensor = self.up(u)
        if self.gate is None:
            return ACTIVATIONS[self.activation](up)
        gate: Tensor = self.gate(u)
        if self.activation != "clamped_silu":
            return ACTIVATIONS[self.activation](gate) * up
        gate, up = gate.clamp(max=CLAMP_LIMIT), up.clamp(-CLAMP_LIMIT, CLAMP_LIMIT)
        return gate * torch.sigmoid(CLAMP_SHARPNESS * gate) * (up + 1)

    def forward(self, u: Tensor) -> Tensor:
        out: Tensor = self.down(self.hidden(u))
        return out


class Router(nn.Module):
    """For rows [n, d], the chosen experts' weights and numbers, each [n, top_k]."""

    selection_bias: Tensor | None  # Sways the choice, but not the weights.
    recorded: list[Tensor] | None = None  # Its logits, while a caller of the model asks for them.

    def __init__(self, form: Form, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.form = form
        self.weight = _parameter(tensors["weight"])
        self.bias = _optional(tensors, "bias")
        self.expert_scale = _optional(tensors, "expert_scale")
        self.register_buffer("selection_bias", tensors.get("selection_bias"))
        if not 0 < form.top_k <= len(self.weight):
            raise ValueError(f"top_k is {form.top_k}, but there are {len(self.weight)} experts")

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        form = self.form
        logits = _wide(linear(u.to(self.weight.dtype), self.weight, self.bias))
        if self.recorded is not None:
            self.recorded.append(logits)
        scores = logits.softmax(-1) if form.scores == "softmax" else logits.sigmoid()
        ranks = scores if self.selection_bias is None else scores + self.selection_bias
        if form.top_groups < form.groups:
            grouped = torch.unflatten(ranks, 1, (form.groups, -1))
            best = grouped.topk(form.group_best).values.sum(2).topk(form.top_groups).indices
            closed = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, False)
            ranks = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
        chosen = ranks.topk(form.top_k).indices
        weights = scores.gather(1, chosen)
        if form.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if self.expert_scale is not None:
            weights = weights * self.expert_scale[chosen]
        return weights * form.routed_scale, chosen


class Block(nn.Module):
    """Computes Y - X from x and u = norm(x):

    multiplier * post_norm(base_post_norm(base(u)) + routed_post_norm(routed) + generated)

    It adopts the tensors with no copy, and their names say which parts it has:

    - norm, post_norm, base_post_norm, routed_post_norm: weight [d], and a bias for norm
    - base.{gate,up,down}: weight [out, in] and bias; base_gate [1, d] scales it by a sigmoid
    - router: weight [E, d], and bias, selection_bias and expert_scale [E]
    - experts.N.{gate,up,down}, of any widths; an absent expert's share of a token is dropped
    - router_norm, routed_norm: norms of x that the router and the experts read in place of u
    - the generator: enc [c, d] with a bias, g_u [r * d, c] and g_v [d * r, c]; or in the gated
      form gated_u and gated_v [r * c, d], and perhaps a mark such as top_k_64
    """

    def __init__(self, form: Form, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.form = form
        tensors = {name.replace(STOCK_SUFFIX + ".", "."): t for name, t in tensors.items()}
        parts = {name.partition(".")[0] for name in tensors} - {"norm"}
        if form.norm != "none":
            self.norm = Norm(form, _within(tensors, "norm"), centred=form.norm == "layer")
        try:
            self._adopt(parts, tensors)
        except KeyError as error:
            raise ValueError(f"a part of a block lacks its weight: {sorted(tensors)}") from error
        if unused := tensors.keys() - self.state_dict().keys():
            raise ValueError(f"a block of this form has no use for {', '.join(sorted(unused))}")

    def _adopt(self, parts: set[str], tensors: dict[str, Tensor]) -> None:
        form = self.form
        if parts & {"enc", "g_u", "g_v", "gated_u", "gated_v"}:
            self.enc = Projection(_within(tensors, "enc"))
            self.generator = options = generator_options(tensors)
            check_generator(options["form"], options["c"], options["top_k"])
            for name, kind in MATRICES[options["form"]].items():
                self.add_module(name, kind(tensors[f"{name}.weight"]))
            if (mark := f"top_k_{options['top_k']}") in tensors:
                self.register_buffer(mark, tensors[mark])
        for name in filter(parts.__contains__, PRE_NORMS + POST_NORMS):
            self.add_module(name, Norm(form, _within(tensors, name), centred=False))
        if "base_gate" in parts:
            self.base_gate = Projection(_within(tensors, "base_gate"))
        self.base = Mlp(form, _within(tensors, "base")) if "base" in parts else None
        routed = parts & {"router", "experts"}
        self.router = Router(form, _within(tensors, "router")) if routed else None
        experts = _within(tensors, "experts")
        count = 0 if self.router is None else len(self.router.weight)
        found = ((str(number), _within(experts, str(number))) for number in range(count))
        self.experts = nn.ModuleDict({name: Mlp(form, own) for name, own in found if own})

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.form.d,):
            raise ValueError(f"the block has d = {self.form.d}, but x has shape {list(x.shape)}")
        rows = x.reshape(-1, self.form.d)
        u = self.part("norm", rows)
        terms = []
        if self.base is not None:
            base = self.base(u)
            if hasattr(self, "base_gate"):
                base = base * self.part("base_gate", u).sigmoid()
            terms.append(self.part("base_post_norm", base))
        if self.experts:
            terms.append(self.part("routed_post_norm", self._routed(rows, u)))
        if hasattr(self, "enc"):
            n = functional.rms_norm(_wide(u), (self.form.d,), eps=GENERATOR_EPS)
            terms.append(generate(n, self, self.generator["form"], self.generator["top_k"]))
        change = self.part("post_norm", sum(terms[1:], terms[0]) if terms else torch.zeros_like(u))
        if self.form.multiplier != 1:
            change = self.form.multiplier * change
        return change.to(x.dtype).view(x.shape)

    def part(self, name: str, x: Tensor) -> Tensor:
        """The named norm or projection of x, or x itself if the block has no such part."""
        out: Tensor = getattr(self, name)(x) if hasattr(self, name) else x
        return out

    def route(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For rows x and u = norm(x): the experts' input, and their weights and numbers."""
        if self.router is None:
            raise ValueError("a dense block routes nothing")
        seen, read = (self.part(n, x) if hasattr(self, n) else u for n in PRE_NORMS[1:])
        weights, chosen = self.router(seen)
        return read, weights, chosen

    def _routed(self, x: Tensor, u: Tensor) -> Tensor:
        read, weights, chosen = self.route(x, u)
        out = torch.zeros_like(u)
        numbers, counts = torch.unique(chosen, return_counts=True)
        by_expert = torch.split(chosen.flatten().argsort(stable=True), counts.tolist())
        for name, slots in zip(map(str, numbers.tolist()), by_expert, strict=True):
            if name in self.experts:
                tokens = slots // self.form.top_k
                share = self.experts[name](read[tokens]) * weights.flatten()[slots, None]
                out.index_add_(0, tokens, share.to(out.dtype))
        return out

    def widths(self) -> list[int]:
        """Of the base, and then of each expert; 0 where one is absent."""
        experts = range(0 if self.router is None else len(self.router.weight))
        mlps = (self.base, *(getattr(self.experts, str(number), None) for number in experts))
        return [0 if mlp is None else len(mlp.up.weight) for mlp in mlps]

    def parameters_per_token(self) -> int:
        """The most that one token reads: all but the experts and the codes that it skips."""
        sizes = sorted(sum(p.numel() for p in mlp.parameters()) for mlp in self.experts.values())
        unvisited = sizes[: max(len(sizes) - self.form.top_k, 0)]
        if hasattr(self, "enc"):
            unvisited.append(skipped_parameters(**self.generator))
        return sum(parameter.numel() for parameter in self.parameters()) - sum(unvisited)
