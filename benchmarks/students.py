"""Times a part of `shrink`, or an expert inside PyTorch, and prints JSON as peer.py does.

It runs on the engine, as the package calls it, or with `--pytorch` in plain PyTorch.
"""

import json
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from unittest import mock

import torch
from hyperexpert import _engine
from hyperexpert.cli.flags import positive
from hyperexpert.cli.main import run
from hyperexpert.engine.fitting import Engine, weights_of
from hyperexpert.runtime.block import Block, Form
from hyperexpert.runtime.hyper_expert import GemmaHyperExpert
from peer import WARM_UP_ITERATIONS, PerTokenExpert, peak_bytes, time_iterations
from peer_layer import fit_layer, predicted_kl
from torch import Tensor, nn
from torch.nn import functional

STEPS_IN_A_PASS = 20  # With fewer than 16, `refine` takes smaller batches.
WITHOUT_ENGINE = mock.patch("hyperexpert.runtime.block.linear", functional.linear)


def random_block(flags: Namespace) -> Block:
    """Gated. With experts it routes as granite does, and has no base."""
    d, width, experts = flags.d, flags.width, flags.experts
    shapes = {"router.weight": (experts, d)} if experts else {}
    for mlp in [f"experts.{number}" for number in range(experts)] or ["base"]:
        shapes |= {f"{mlp}.{part}.weight": (width, d) for part in ("gate", "up")}
        shapes[f"{mlp}.down.weight"] = (d, width)
    tensors = {name: torch.randn(shape).div_(shape[1] ** 0.5) for name, shape in shapes.items()}
    return Block(Form(d, top_k=flags.top_k if experts else 0, renormalize=True), tensors)


def layer_of(block: Block, rows: int) -> _engine.Layer:
    x, y = torch.randn(2, rows, block.form.d)
    return Engine().layer(block, _engine.cache_of(x, y), torch.eye(block.form.d))


def time_steps(flags: Namespace, module: nn.Module, loss_of: Callable[[], Tensor]) -> list[float]:
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(loss_of())
        optimizer.step()

    return time_iterations(step, flags.seconds, "cpu")


def student_step(flags: Namespace) -> list[float]:
    """Ours is a step of `refine`, which also reads its batch and guards against spikes."""
    block = random_block(flags)
    if flags.pytorch:
        (x, y), sensitivity = torch.randn(2, flags.tokens, flags.d), torch.eye(flags.d)
        with WITHOUT_ENGINE:
            loss_of = partial(predicted_kl, block, x, y, sensitivity)
            return time_steps(flags, block.requires_grad_(), loss_of)

    moments: list[float] = []

    def note(step: int, _steps: int) -> None:
        if step >= WARM_UP_ITERATIONS:
            moments.append(time.perf_counter())
        if len(moments) > 2 and moments[-1] - moments[0] > flags.seconds:
            raise TimeoutError

    endless = _engine.RefineOptions(passes=1000)
    with suppress(TimeoutError):
        layer_of(block, STEPS_IN_A_PASS * flags.tokens).refine(weights_of(block), endless, note)
    return [end - start for start, end in pairwise(moments)]


def gram(flags: Namespace) -> list[float]:
    h = torch.randn(flags.tokens, flags.width)
    if flags.pytorch:
        total = torch.zeros(flags.width, flags.width)
        return time_iterations(lambda: total.addmm_(h.T, h), flags.seconds, "cpu")
    sums = _engine.Gram(flags.width)
    return time_iterations(lambda: sums.add(h), flags.seconds, "cpu")


def choose(flags: Namespace) -> list[float]:
    """Half of an MLP's neurons, and its refit, once the Gram matrix is there. It runs once."""
    if flags.pytorch:
        raise ValueError("`choose` has no twin in PyTorch")
    block = random_block(flags)
    layer, start = layer_of(block, flags.tokens), time.perf_counter()
    layer.narrowed([width // 2 for width in block.widths()])
    return [time.perf_counter() - start]


def whole_layer(flags: Namespace) -> list[float]:
    """A dense layer's Gram matrix, three quarters of its neurons, and their training. Twice."""
    block, width, sensitivity = random_block(flags), flags.width * 3 // 4, torch.eye(flags.d)
    x, y = torch.randn(2, flags.tokens, flags.d)

    def seconds() -> float:
        start = time.perf_counter()
        if flags.pytorch:
            with WITHOUT_ENGINE:
                fit_layer(block, x, y, sensitivity, width)
        else:
            layer = Engine().layer(block, _engine.cache_of(x, y), sensitivity)
            layer.refine(layer.narrowed([width]), _engine.RefineOptions(passes=2), lambda *_: None)
        return time.perf_counter() - start

    return [seconds(), seconds()]


def module_step(flags: Namespace) -> list[float]:
    """PyTorch's loop and optimizer around an expert with c = b = width."""
    kind = PerTokenExpert if flags.pytorch else GemmaHyperExpert
    expert, (x, y) = (
        kind(flags.d, flags.width, 4, flags.width),
        torch.randn(2, flags.tokens, flags.d),
    )
    return time_steps(flags, expert, lambda: functional.mse_loss(expert(x), y))


WORK = {
    "student-step": student_step,
    "gram": gram,
    "choose": choose,
    "layer": whole_layer,
    "module-step": module_step,
}


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("work", choices=WORK)
    add("--pytorch", action="store_true")
    for size, default in {"d": 576, "width": 1536, "top-k": 8, "tokens": 512}.items():
        add(f"--{size}", type=positive, default=default, help="(%(default)s)")
    add("--experts", type=positive, default=0, help="none in a dense block")
    add("--threads", type=positive, default=torch.get_num_threads())
    add("--seconds", type=float, default=2.0, help="how long to time for (%(default)s)")
    flags = parser.parse_args(argv)

    torch.set_num_threads(flags.threads)
    _engine.set_threads(flags.threads)
    torch.manual_seed(0)
    print(json.dumps({"seconds": WORK[flags.work](flags), "peak_bytes": peak_bytes("cpu")}))


if __name__ == "__main__":
    run(main)
