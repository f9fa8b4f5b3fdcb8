"""The PyTorch half of the benchmark: times one kind of work and prints a line of JSON.

`seconds` lists each iteration, and `peak_bytes` is the process's peak resident memory on a CPU or
the allocator's peak on a GPU. `autocast` keeps fp32 weights and multiplies in bf16.
"""

import json
import resource
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples" / "pytorch"))
from hyper_expert import GemmaHyperExpert, gelu_tanh
from micro_deepseek import Config, MicroDeepSeek

VOCAB_SIZE = 256
BLOCK_SIZE = 128
NEW_TOKENS = 120
WARM_UP_ITERATIONS = 3

Iteration = Callable[[], object]


def plain(layer: nn.Linear, x: Tensor) -> Tensor:
    return functional.linear(x, layer.weight, layer.bias)


class PerTokenExpert(GemmaHyperExpert):
    """The expert as its formula reads, in plain PyTorch, which forms U and V for each token."""

    def change(self, x: Tensor) -> Tensor:
        z = gelu_tanh(plain(self.enc, x))
        down = functional.linear(z, self.g_u.weight).view(-1, self.r, self.d)
        up = functional.linear(z, self.g_v.weight).view(-1, self.d, self.r)
        base = plain(self.b_proj, gelu_tanh(plain(self.b_fc, x)))
        return base + (up @ gelu_tanh(down @ x.reshape(-1, self.d, 1))).view(x.shape)


def weight_dtype(flags: Namespace) -> torch.dtype:
    return torch.bfloat16 if flags.dtype == "bf16" else torch.float32


def autocast(flags: Namespace) -> torch.autocast:
    return torch.autocast(flags.device, torch.bfloat16, enabled=flags.dtype == "autocast")


def make_expert(flags: Namespace) -> GemmaHyperExpert:
    # Allocated in its own dtype, so that the peak memory holds no fp32 copy.
    with torch.device("meta"):
        sizes = flags.d, flags.c, flags.r, flags.b
        expert = GemmaHyperExpert(*sizes, form="gated") if flags.gated else PerTokenExpert(*sizes)
        expert.to(weight_dtype(flags))
    for parameter in expert.to_empty(device=flags.device).parameters():
        nn.init.uniform_(parameter, -0.01, 0.01)
    return expert


def make_model(flags: Namespace) -> MicroDeepSeek:
    model = MicroDeepSeek(Config(VOCAB_SIZE, BLOCK_SIZE, num_experts=flags.experts))
    return model.to(flags.device, weight_dtype(flags))


def training_step(flags: Namespace, module: nn.Module, loss_of: Callable[[], Tensor]) -> Iteration:
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-3, fused=True)
    forward = torch.compile(loss_of) if flags.compile else loss_of

    def step() -> None:
        optimizer.zero_grad()
        with autocast(flags):
            loss = forward()
        torch.autograd.backward(loss)
        optimizer.step()

    return step


def expert_step(flags: Namespace) -> Iteration:
    expert = make_expert(flags)
    shape = (2, flags.tokens or 512, flags.d)
    x, y = torch.randn(shape, device=flags.device, dtype=weight_dtype(flags))

    def rel_mse() -> Tensor:
        error = expert.forward(x) - y
        loss: Tensor = error.float().square().sum() / y.float().square().sum()
        return loss

    return training_step(flags, expert, rel_mse)


def expert_token(flags: Namespace) -> Iteration:
    expert = make_expert(flags)
    x = torch.randn(1, flags.d, device=flags.device, dtype=weight_dtype(flags))
    forward = torch.compile(expert.forward) if flags.compile else expert.forward

    def token() -> None:
        with torch.inference_mode(), autocast(flags):
            forward(x)

    return token


def model_step(flags: Namespace) -> Iteration:
    model = make_model(flags)
    tokens = flags.tokens or 16 * BLOCK_SIZE
    length = min(tokens, BLOCK_SIZE)
    if tokens % length:
        raise ValueError(f"--tokens is {tokens}, not a whole number of sequences of {BLOCK_SIZE}")
    ids, targets = torch.randint(VOCAB_SIZE, (2, tokens // length, length), device=flags.device)
    return training_step(flags, model, lambda: model.forward(ids, targets).loss)


def model_generate(flags: Namespace) -> Iteration:
    model = make_model(flags)
    prompt = torch.zeros(1, 1, dtype=torch.int64, device=flags.device)
    if flags.compile:
        for block in model.blocks:
            block.compile(dynamic=True)

    def generate() -> Tensor:
        with autocast(flags):
            return model.generate(prompt, NEW_TOKENS, top_k=40, use_cache=flags.cache)

    return generate


WORK = {
    "expert-step": expert_step,
    "expert-token": expert_token,
    "model-step": model_step,
    "model-generate": model_generate,
}


def time_iterations(iteration: Iteration, budget: float, device: str) -> list[float]:
    synchronize = torch.get_device_module(device).synchronize

    def timed() -> float:
        start = time.perf_counter()
        iteration()
        synchronize()
        return time.perf_counter() - start

    for _ in range(WARM_UP_ITERATIONS):
        if timed() > budget:
            break
    seconds: list[float] = []
    deadline = time.perf_counter() + budget
    while len(seconds) < 2 or time.perf_counter() < deadline:
        seconds.append(timed())
    return seconds


def peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("work", choices=WORK)
    for size, default in {"d": 2816, "c": 512, "r": 4, "b": 512}.items():
        add(f"--{size}", type=int, default=default, help="an expert size (%(default)s)")
    add("--gated", action="store_true", help="the expert's gated form, with all codes")
    add("--tokens", type=int, help="in a step (512 for the expert, 2048 for the model)")
    add("--experts", type=int, default=4, help="in the model's layers (%(default)s)")
    add("--dtype", choices=("fp32", "bf16", "autocast"), default="fp32")
    add("--compile", action="store_true", help="use torch.compile")
    add("--cache", action="store_true", help="generate with a KV cache")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--seconds", type=float, default=2.0, help="how long to time for (%(default)s)")
    flags = parser.parse_args(argv)
    if flags.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("PyTorch finds no CUDA device")

    torch.set_num_threads(flags.threads)
    torch.manual_seed(0)
    iteration = WORK[flags.work](flags)
    if flags.compile:
        iteration()  # Compiling is slow enough to pass for the whole warm-up.
    seconds = time_iterations(iteration, flags.seconds, flags.device)
    peak = peak_bytes(flags.device)
    print(json.dumps({"seconds": seconds, "peak_bytes": peak, "version": torch.__version__}))


if __name__ == "__main__":
    main()
