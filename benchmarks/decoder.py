"""hx::Decoder beside transformers and llama.cpp, on one model's folder, as a Markdown table.

Each reads a prompt of 512 tokens, generates 64 from one, and takes an SGD step on 2 x 512 (or only
its gradient). With --check it compares our logits in each type with transformers' in fp32 instead.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

PROGRAM = Path(__file__).resolve().parents[1] / "build/release/benchmarks/decoder_speed"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
OURS = {dtype: ["--dtype", dtype] for dtype in DTYPES}
OURS |= {"rounded": ["--dtype", "fp32", "--rounded"], "int8": ["--dtype", "bf16", "--int8"]}
OURS |= {"int8-fp32": ["--dtype", "fp32", "--int8"]}
TOKENS = {"prompt": 512, "generate": 64, "gradient": 1024, "step": 1024}
SMOLLM2: dict[str, Any] = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
SMOLLM2 |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
SMOLLM2 |= {"tie_word_embeddings": True}
Seconds = dict[str, float]  # By task.


def output_of(command: list[Any], threads: int) -> str:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    return subprocess.check_output([str(word) for word in command], env=environment, text=True)


def ours(flags: argparse.Namespace, dtype: str) -> Seconds:
    command = [flags.program, "--model", flags.model, *OURS[dtype], "--seconds", flags.seconds]
    command += ["--device", flags.device, "--tasks", *flags.tasks]
    lines = output_of(command, flags.threads).splitlines()
    return {task: float(seconds) for task, seconds in map(str.split, lines)}


def median_seconds(work: Callable[[], object], budget: float) -> float:
    work()
    times: list[float] = []
    while len(times) < 2 or sum(times) < budget:
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median_high(times)


def of_transformers(flags: argparse.Namespace, dtype: str) -> Seconds:
    model: Any = AutoModelForCausalLM.from_pretrained(flags.model, dtype=DTYPES[dtype])
    ids = torch.randint(model.config.get_text_config().vocab_size, (2, TOKENS["prompt"]))
    model, ids = model.to(flags.device), ids.to(flags.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def gradient() -> None:
        optimizer.zero_grad()
        logits = model(ids, use_cache=False).logits.flatten(0, 1).float()
        torch.autograd.backward(functional.cross_entropy(logits, ids.flatten()))

    def step() -> None:
        gradient()
        optimizer.step()

    @torch.inference_mode()
    def prompt() -> None:
        model(ids[:1], logits_to_keep=1)

    @torch.inference_mode()
    def generate() -> None:
        count = TOKENS["generate"]
        model.generate(ids[:1, :1], min_new_tokens=count, max_new_tokens=count, do_sample=False)

    works = {work.__name__: work for work in (prompt, generate, gradient, step)}
    return {task: median_seconds(works[task], flags.seconds) for task in flags.tasks}


def of_llama_cpp(flags: argparse.Namespace) -> Seconds:
    command = [flags.llama_bench, "-m", flags.gguf, "-t", flags.threads, "-r", 3, "-o", "json"]
    runs = output_of([*command, "-p", TOKENS["prompt"], "-n", TOKENS["generate"]], flags.threads)
    return {
        "prompt" if run["n_prompt"] else "generate": statistics.median(run["samples_ns"]) / 1e9
        for run in json.loads(runs)
    }


@torch.inference_mode()
def check_logits(flags: argparse.Namespace) -> None:
    text = flags.check.read_text(encoding="utf-8")[:20_000]
    ids = torch.tensor(AutoTokenizer.from_pretrained(flags.model)(text).input_ids[:1024])
    ids = ids.view(2, 512)
    exact = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)(ids).logits
    found = {"transformers": exact}
    print("| | From | KL | Relative error |\n|---|---|---|---|")
    for dtype in flags.dtypes:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "ids.npy")
            np.save(file, ids.numpy())
            command = [flags.program, "--model", flags.model, *OURS[dtype], "--logits", file]
            output_of(command, flags.threads)
            own = torch.from_numpy(np.load(file))
        for name, theirs in found.items():
            given, wanted = (x.flatten(0, 1).double().log_softmax(-1) for x in (own, theirs))
            kl = functional.kl_div(given, wanted, reduction="batchmean", log_target=True)
            print(f"| {dtype} | {name} | {kl:.1e} | {(own - theirs).norm() / theirs.norm():.1e} |")
        if dtype == "bf16":
            found[dtype] = own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--dtypes", nargs="+", choices=OURS, default=list(DTYPES))
    parser.add_argument("--peer-dtypes", nargs="*", choices=DTYPES, default=list(DTYPES))
    parser.add_argument(
        "--tasks", nargs="+", choices=TOKENS, default=["step", "prompt", "generate"]
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--random", action="store_true", help="first write a model to the folder")
    parser.add_argument("--check", type=Path, metavar="TEXT")
    parser.add_argument("--gguf", type=Path, help="the model for llama.cpp, beside our last type")
    parser.add_argument("--llama-bench", default="llama-bench")
    parser.add_argument("--program", type=Path, default=PROGRAM)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=4, help="for each task")
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    if flags.random:
        flags.model.mkdir()
        AutoModelForCausalLM.from_config(LlamaConfig(**SMOLLM2)).save_pretrained(flags.model)
    if flags.check:
        check_logits(flags)
        return

    print("| Tokens a second | hx::Decoder | transformers | llama.cpp |\n|---|---|---|---|")
    for dtype in flags.dtypes:
        own = ours(flags, dtype)
        llama_cpp = of_llama_cpp(flags) if flags.gguf and dtype == flags.dtypes[-1] else {}
        others = of_transformers(flags, dtype) if dtype in flags.peer_dtypes else {}, llama_cpp
        print(f"| peak MB, {dtype} | {own.pop('peak_bytes') / 1e6:.0f} | | |")
        for task, seconds in own.items():
            cells = [f"{task}, {dtype}", f"{TOKENS[task] / seconds:.1f}"]
            cells += [
                f"{TOKENS[task] / other[task]:.1f} (ours is {other[task] / seconds:.2f}x)"
                if task in other
                else ""
                for other in others
            ]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
