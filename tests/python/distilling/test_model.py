"""`hyperexpert distill`, and what the other commands make of its folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from commands import contents, evaluate, teacher_in
from hyperexpert import load_folder
from hyperexpert.calibration.writing import Writer
from hyperexpert.cli.main import main
from hyperexpert.pipeline.workspace import Workspace
from tiny import ROOT, VOCABULARY

PROGRAM = Path(os.environ.get("HYPEREXPERT_EXAMPLES", ROOT / "build/release/examples")) / "distill"
QUICK = ["--c", "4", "--r", "2", "--b", "2", "--steps", "20", "--batch", "64"]


def encode(text):
    return [VOCABULARY.index(letter if letter in VOCABULARY else "<unk>") for letter in text]


TURN = [2, *encode("user\nWrite.<eos>"), 2, *encode("assistant\n")]


def distill(teacher, out, *flags):
    main(["distill", teacher, "--out", str(out), *QUICK, *map(str, flags)])
    return json.loads((out / "result.json").read_text())["result"]


def shards(folder):
    return {name: data for name, data in contents(folder).items() if name.suffix == ".safetensors"}


def test_its_folder_opens_everywhere_and_heals(tmp_path, text, capsys):
    teacher, out = teacher_in(tmp_path / "teacher"), tmp_path / "out"
    (tmp_path / "teacher/README.md").write_text("---\nlicense: mit\n---\nThe teacher.")
    result = distill(teacher, out, "--text", text, "--layers", "1-2", "--top-k", 2)
    printed = capsys.readouterr()
    assert all(part in printed.err for part in ("size: ", "memory: ", "disk: ", "time: ", "100%"))
    assert f"{result['kl_without']:.4g}" in printed.out
    card = (out / "README.md").read_text()
    assert "license: mit" in card
    assert f"{result['kl']:.4g}" in card
    assert str(tmp_path) not in card + (out / "result.json").read_text()
    assert (out / "teacher_README.md").read_text().endswith("The teacher.")

    ids = torch.tensor([encode("hello")])
    remote = hf.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    assert torch.equal(remote(ids).logits, load_folder(out)(ids).logits)
    assert remote.num_parameters() == result["parameters"] - 2 * (16 + 1)  # Scales, and a mark.

    before = evaluate(capsys, out, teacher, "--text", text)["kl"]
    flags = ["--teacher", teacher, "--text", str(text), "--own-share", "0", "--tokens", "1024"]
    main(["heal", str(out), *flags, "--batch", "64", "--lr", "0.03", "--out", str(tmp_path / "h")])
    assert evaluate(capsys, tmp_path / "h", teacher, "--text", text)["kl"] < before

    (out / "README.md").write_text("Mine.")
    with pytest.raises(ValueError, match=r"README\.md.*would be lost"):
        distill(teacher, out, "--text", text, "--overwrite")


@pytest.mark.skipif(not PROGRAM.exists(), reason="the C++ programs are not built")
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_program_gives_the_same_bits(dtype, tmp_path, text):
    teacher, ids = teacher_in(tmp_path / "teacher", "gemma4"), tmp_path / "ids.npy"
    # The tests' programs are built at -O1, where g++ fuses no multiply-add, and the engine at -O2.
    # The portable kernels have none to fuse.
    alike = {"HYPEREXPERT_MAX_ISA": "portable", "OMP_NUM_THREADS": "1"}
    env = os.environ | alike | {"PYTHONPATH": str(ROOT / "python")}
    command = [sys.executable, "-m", "hyperexpert", "distill", teacher, "--text", text]
    for line in (
        [*command, "--save-ids", ids, "--out", tmp_path / "python"],
        [PROGRAM, "--model", teacher, "--ids", ids, "--out", tmp_path / "cpp"],
    ):
        subprocess.run([*line, "--dtype", dtype, *QUICK], check=True, capture_output=True, env=env)
    assert shards(tmp_path / "python") == shards(tmp_path / "cpp")


def test_gemma_4_with_a_chat_template_gets_text_as_its_own_turn(tmp_path, text, capsys):
    teacher, ids = teacher_in(tmp_path / "teacher", "gemma4"), tmp_path / "ids.npy"
    distill(teacher, tmp_path / "out", "--text", text, "--save-ids", ids, "--layers", 0)
    assert "own turn" in capsys.readouterr().err
    windows = np.load(ids)
    assert (windows[:, : len(TURN)] == TURN).all()
    said = windows[:, len(TURN) :].flatten().tolist()
    assert said == encode(text.read_text())[: len(said)]

    tokenizer = hf.AutoTokenizer.from_pretrained(teacher)
    writer = Writer(hf.AutoModelForCausalLM.from_pretrained(teacher), tokenizer, 0, Workspace())
    written = [example.ids for group in writer.plain(256) for example in group]
    assert written
    assert all(own[: len(TURN)] == TURN for own in written)

    main(["capture", "--model", teacher, "--text", str(text), "--out", str(tmp_path / "cache")])
    assert "own turn" in capsys.readouterr().err

    (tmp_path / "teacher/chat_template.jinja").unlink()  # A base model takes text as it is.
    distill(teacher, tmp_path / "base", "--text", text, "--save-ids", tmp_path / "base.npy")
    assert np.load(tmp_path / "base.npy")[0, :3].tolist() == [2, *encode(text.read_text()[:2])]


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--keep", "0.01"], "--keep is 0.01"),
        (["--layers", "9"], "--layers: there is no layer 9"),
        (["--tokens", "40"], "too little text"),
        (["--steps", str(10**30)], "--steps is too large"),
    ],
)
def test_bad_flags_are_refused_before_any_work(flags, error, tmp_path, text):
    with pytest.raises(ValueError, match=error):
        distill(teacher_in(tmp_path / "teacher"), tmp_path / "out", "--text", text, *flags)
    assert not (tmp_path / "out").exists()
