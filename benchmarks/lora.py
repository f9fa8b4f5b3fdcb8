"""A LoRA step of hx::Decoder beside transformers with peft, as a Markdown table.

Both recompute each layer in the backward pass, and each runs in a process of its own. A step takes
one sequence of random tokens or, with --chats, that many examples of unequal lengths. We pack
those, and transformers pads each batch to its longest.
"""

import argparse
import multiprocessing
import random
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import peft
import torch
from decoder import DTYPES, output_of
from hyperexpert.calibration.examples import NO_TOKEN
from hyperexpert.prompts.tuning import Labelled, TuningExamples
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

PROGRAM = Path(__file__).resolve().parents[1] / "build/release/benchmarks/lora_speed"
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
RANK = 8
Figures = tuple[float, int]  # The fastest step's seconds, and the peak of resident bytes.


def examples_of(flags: argparse.Namespace) -> list[Labelled]:
    """A chat's prompt and answer have log-normal lengths, with medians of 40 and 80 tokens."""
    draws = random.Random(0)
    vocabulary = AutoConfig.from_pretrained(flags.model).get_text_config().vocab_size

    def length(median: int) -> int:
        return min(max(round(median * draws.lognormvariate(0, 0.8)), 2), flags.tokens // 2)

    def example(prompt: int, answer: int) -> Labelled:
        ids = draws.choices(range(vocabulary), k=prompt + answer)
        return ids, [NO_TOKEN] * prompt + ids[prompt:]

    chats = [example(length(40), length(80)) for _ in range(flags.chats)]
    return chats or [example(1, flags.tokens - 1)]


def ours(flags: argparse.Namespace, dtype: str, examples: list[Labelled]) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        file = TuningExamples()
        for example in examples:
            file.add(*example)
        file.save(data := Path(folder, "examples"))
        command = [flags.program, "--model", flags.model, "--data", data, "--dtype", dtype]
        command += ["--rank", RANK, "--row", flags.tokens, "--steps", flags.steps]
        command += ["--int8"] * (flags.weights == "int8") + ["--targets", *flags.targets]
        *seconds, peak = output_of(command, flags.threads).split()
    return min(map(float, seconds)), int(peak)


def of_peft(flags: argparse.Namespace, dtype: str, examples: list[Labelled]) -> Figures:
    torch.set_num_threads(flags.threads)
    model: Any = AutoModelForCausalLM.from_pretrained(flags.model, dtype=DTYPES[dtype])
    model.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(r=RANK, lora_alpha=16, target_modules=flags.targets)
    model = peft.get_peft_model(model, config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)

    def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], True, filler)

    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        for at in range(0, len(examples), flags.batch):
            ids, labels = map(list, zip(*examples[at : at + flags.batch], strict=True))
            # Padding on the right needs no mask, which would only slow attention down.
            given = {"input_ids": padded(ids, 0), "labels": padded(labels, NO_TOKEN)}
            model(**given, use_cache=False, num_items_in_batch=answers_in(examples)).loss.backward()
        optimizer.step()
        return time.perf_counter() - start

    seconds = min(step() for _ in range(flags.steps))
    return seconds, 1024 * int(
        re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    )


def answers_in(examples: list[Labelled]) -> int:
    return sum(len(labels) - labels.count(NO_TOKEN) for _, labels in examples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--dtypes", nargs="+", choices=DTYPES, default=["bf16"], help="ours")
    add("--peft", nargs="*", choices=DTYPES, default=list(DTYPES), help="its dtypes")
    add("--weights", choices=("stored", "int8"), default="stored", help="ours")
    add("--targets", nargs="+", default=TARGETS)
    add("--tokens", type=int, default=2048, help="in the sequence, or in a packed row")
    add("--chats", type=int, default=0, help="in a step")
    add("--batch", type=int, default=8, help="chats in a padded batch")
    add("--steps", type=int, default=3, help="of which the fastest counts")
    add("--program", type=Path, default=PROGRAM)
    add("--threads", type=int, default=torch.get_num_threads())
    flags = parser.parse_args()
    examples = examples_of(flags)
    lengths, answers = [len(ids) for ids, _ in examples], answers_in(examples)
    batches = [lengths[at : at + flags.batch] for at in range(0, len(lengths), flags.batch)]
    with_padding = sum(len(batch) * max(batch) for batch in batches)
    print(f"{sum(lengths)} tokens, {with_padding} with padding, and {answers} targets.\n")
    print("| | Seconds a step | Targets a second | Peak GiB |\n|---|---|---|---|")

    def show(name: str, seconds: float, peak: int) -> None:
        print(
            f"| {name} | {seconds:.2f} | {answers / seconds:.0f} | {peak / 2**30:.2f} |", flush=True
        )

    for dtype in flags.dtypes:
        show(f"hx::Decoder, {dtype}, {flags.weights} weights", *ours(flags, dtype, examples))
    for dtype in flags.peft:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            show(f"peft, {dtype}", *pool.submit(of_peft, flags, dtype, examples).result())


if __name__ == "__main__":
    main()
