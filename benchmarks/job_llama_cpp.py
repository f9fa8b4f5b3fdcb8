"""Runs a model for one job and its teacher in llama.cpp: right answers, bytes and prompt speed.

Each is quantized with an importance matrix from the job's prompts. llama-imatrix and llama-quantize
must be on PATH. The models run in llama-cpp-python, which pip builds for this CPU.
"""

import json
import sys
import time
from argparse import ArgumentParser, Namespace
from importlib import import_module
from pathlib import Path
from typing import Any

from hyperexpert.calibration.records import prompt_of
from hyperexpert.cli.flags import positive
from hyperexpert.cli.main import run
from job_scores import ANSWER_TOKENS, is_right, read_test
from stacking import output
from transformers import AutoTokenizer

WINDOW, IMPORTANCE_WINDOWS = 512, 8


def quantized(flags: Namespace, folder: Path, name: str, kinds: list[str]) -> list[Path]:
    whole, matrix = (flags.work / f"{name}.{end}.gguf" for end in ("F16", "imatrix"))
    if not whole.exists():
        output(sys.executable, flags.converter, folder, "--outtype", "f16", "--outfile", whole)
    if not matrix.exists():
        text = ("-f", flags.work / "prompts.txt", "-c", WINDOW, "--chunks", IMPORTANCE_WINDOWS)
        options = ("-t", flags.threads, "--parse-special", "--no-ppl")
        output("llama-imatrix", "-m", whole, *text, *options, "-o", matrix)
    files = [flags.work / f"{name}.{kind}.gguf" for kind in kinds]
    for file, kind in zip(files, kinds, strict=True):
        if not file.exists():
            output("llama-quantize", "--imatrix", matrix, whole, file, kind, flags.threads)
    return files


def reading_speed(model: Any, ids: list[int]) -> float:
    """Tokens a second: the best of three turns."""

    def seconds() -> float:
        model.reset()
        start = time.perf_counter()
        model.eval(ids)
        return time.perf_counter() - start

    return len(ids) / min(seconds() for _ in range(3))


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--teacher", required=True, type=Path, help="its folder")
    add("--prompts", required=True, type=Path, help="of job_prompts.py, beside its test file")
    add("--converter", required=True, type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    add("--teacher-kinds", nargs="+", default=["Q8_0", "Q4_K_M", "Q2_K"])
    add("--tested", type=positive, default=100, help="of the test's prompts (%(default)s)")
    add("--threads", type=positive, default=2)
    add("--work", required=True, type=Path, help="keeps the GGUF files")
    flags = parser.parse_args(argv)

    flags.work.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(flags.folder)
    records = map(json.loads, flags.prompts.read_text(encoding="utf-8").splitlines())
    texts = (prompt_of(record, tokenizer, None)[0] for record in records)
    (flags.work / "prompts.txt").write_text("\n".join(texts), encoding="utf-8")
    test = read_test(flags.prompts.with_stem(f"{flags.prompts.stem}-test"), tokenizer)
    window = [token for ids, _ in test for token in ids][:WINDOW]
    files = quantized(flags, flags.folder, "shrunk", ["Q8_0", "Q4_K_M"])
    files += quantized(flags, flags.teacher, "teacher", flags.teacher_kinds)
    threads = {"n_threads": flags.threads, "n_threads_batch": flags.threads}
    for file in files:
        model = import_module("llama_cpp").Llama(str(file), n_ctx=1024, verbose=False, **threads)
        right, speed = 0, reading_speed(model, window)
        for ids, wanted in test[: flags.tested]:
            done = model(ids, max_tokens=ANSWER_TOKENS, temperature=0, repeat_penalty=1, stop="\n")
            right += is_right(done["choices"][0]["text"], wanted)
        figures = f"{file.stat().st_size / 1e6:.0f} MB, {speed:.0f} prompt tokens a second"
        print(f"{file.stem}: {right} of {flags.tested} right, {figures}", flush=True)


if __name__ == "__main__":
    run(main)
