"""What release 0.1 wrote still opens: model folders, and the work of runs that were killed."""

import json
import shutil

import pytest
import torch
import transformers as hf
from commands import evaluate, shrink
from hyperexpert.cli.main import main
from hyperexpert.folder import load_folder
from safetensors.torch import load_file
from tiny import ROOT
from torch.testing import assert_close

STORED = ROOT / "tests/fixtures/folders_0.1"
TEACHER, TEXT = str(STORED / "teacher"), str(STORED / "text.txt")
HEALING = ["--teacher", TEACHER, "--tokens", "512", "--passes", "2", "--text", TEXT]


def tensors(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("name", ["shrunk", "spliced"])
def test_a_folder_gives_its_logits_by_its_own_code_and_by_ours(name, tmp_path):
    expected = load_file(STORED / "logits.safetensors")
    own = hf.AutoModelForCausalLM.from_pretrained(STORED / name, trust_remote_code=True)
    for model in (own, load_folder(STORED / name)):
        assert_close(model(expected["ids"]).logits, expected[name], rtol=1e-4, atol=1e-4)
    model.save_pretrained(tmp_path)
    assert_close(tensors(tmp_path), tensors(STORED / name), rtol=0, atol=0)
    configs = [json.loads((f / "config.json").read_text()) for f in (tmp_path, STORED / name)]
    assert configs[0]["hyperexpert"] == configs[1]["hyperexpert"]


def test_a_finished_folder_is_known_and_evaluated(tmp_path, capsys):
    out = shutil.copytree(STORED / "shrunk", tmp_path / "out")
    shrink(TEACHER, out, "--generator", 0.1, "--text", TEXT)
    assert "finished earlier" in capsys.readouterr().err
    assert evaluate(capsys, out, TEACHER, "--tokens", 256)["kl"] > 0


def test_a_killed_shrink_goes_on_with_the_student_that_it_left(tmp_path, capsys):
    out = shutil.copytree(STORED / "stopped_shrink", tmp_path / "out")
    shrink(TEACHER, out, "--generator", 0.1, "--text", TEXT)
    assert "resuming" in capsys.readouterr().err
    first = [
        {k: t for k, t in tensors(f).items() if "layers.0." in k} for f in (out, STORED / "shrunk")
    ]
    assert_close(*first, rtol=0, atol=0)
    records = [json.loads((f / "shrink.json").read_text()) for f in (out, STORED / "shrunk")]
    assert records[0]["layers"][0] == records[1]["layers"][0]


def test_a_killed_heal_goes_on_from_its_checkpoint(tmp_path, capsys):
    out = shutil.copytree(STORED / "stopped_heal", tmp_path / "out")
    main(["heal", str(STORED / "shrunk"), *HEALING, "--out", str(out)])
    said = capsys.readouterr().err
    assert "resuming" in said and "stage 1 of" not in said and "stage 2 of 2" in said
    history = load_file(STORED / "stopped_heal/.work/kept/healing.safetensors")["history"]
    (healing,) = json.loads((out / "shrink.json").read_text())["healing"]
    assert torch.tensor(healing["curve"][1], dtype=torch.float64).equal(history[0])
