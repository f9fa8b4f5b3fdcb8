"""Healing as a command: to its end, killed, and under torchrun."""

import json
import math
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from commands import Killed, contents, page_text, shrink, teacher_in, weights
from hyperexpert.cli.main import main
from hyperexpert.folder import load_folder
from hyperexpert.healing import rounds, stages
from hyperexpert.healing.options import HealOptions
from safetensors.torch import load_file
from tiny import ROOT, VOCABULARY, changed, encode, save_teacher, tiny_model
from torch.overrides import TorchFunctionMode

ROUND_TOKENS = 512
# Rounds as short as in these tests, in a process of its own.
PROGRAM = f"""
from hyperexpert.cli.main import run
from hyperexpert.healing import rounds
rounds.ROUND_TOKENS = {ROUND_TOKENS}
run()
"""


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_teacher(tiny_model("llama"), tmp_path_factory.mktemp("teacher"))


@pytest.fixture(scope="module")
def shrunk(teacher, tmp_path_factory):
    out = tmp_path_factory.mktemp("shrunk")
    shrink(teacher, out, "--layers", "1-2", "--generator", 0.2)
    return out


def arguments(folder, teacher, out, *flags):
    sizes = ["--tokens", 3 * ROUND_TOKENS, "--passes", 2, "--batch", 160, "--lr", 0.02]
    return [*map(str, ["heal", folder, "--teacher", teacher, "--out", out, *sizes, *flags])]


def heal(*given):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rounds, "ROUND_TOKENS", ROUND_TOKENS)
        main(arguments(*given))


@pytest.fixture(scope="module")
def healed(shrunk, teacher, tmp_path_factory):
    out = tmp_path_factory.mktemp("healed")
    heal(shrunk, teacher, out)
    return out


def healings(folder):
    return json.loads((folder / "shrink.json").read_text())["healing"]


def tensors(folder):
    return load_file(folder / "model.safetensors")


def test_the_folder_is_better_and_says_so(shrunk, healed, teacher, capsys):
    (entry,) = healings(healed)
    assert entry["after"] == min(kl for _, kl in entry["curve"]) < entry["before"]
    assert len(entry["curve"]) == 1 + 3 * 2
    sentence = f"from {entry['before']:.4f} to {entry['after']:.4f}"
    assert sentence in page_text(healed)
    assert sentence in (healed / "README.md").read_text()
    assert contents(healed).keys() == contents(shrunk).keys()
    blocks = {key for key in tensors(shrunk) if ".mlp." in key and "norm" not in key}
    assert changed(tensors(shrunk), tensors(healed)) == {k for k in blocks if ".0." not in k}
    heal(shrunk, teacher, healed)
    assert "finished earlier" in capsys.readouterr().err


def test_a_student_that_shrink_has_trained_still_gains(shrunk, teacher, tmp_path):
    """From four times the text that it was fitted on."""
    main(arguments(shrunk, teacher, tmp_path, "--tokens", 4096))
    (entry,) = healings(tmp_path)
    assert entry["after"] < 0.95 * entry["before"]


@pytest.mark.parametrize("lr", [100, 1e38])
def test_an_absurd_rate_leaves_the_model_as_it_was(healed, teacher, tmp_path, lr):
    heal(healed, teacher, tmp_path, "--lr", lr, "--tokens", 512)
    assert weights(tmp_path) == weights(healed)
    _, entry = healings(tmp_path)
    assert entry["after"] == entry["before"] < math.inf
    assert "left as they were" in (tmp_path / "README.md").read_text()


def test_a_killed_run_resumes_to_the_same_bits(shrunk, healed, teacher, tmp_path, monkeypatch):
    save, saves = stages.save_piece, []

    def mortal(*given):
        saves.append(given)
        if len(saves) in (2, 6):  # Inside a round, and after one.
            raise Killed
        save(*given)

    monkeypatch.setattr(stages, "save_piece", mortal)
    for _ in range(2):
        with pytest.raises(Killed):
            heal(shrunk, teacher, tmp_path)
        with pytest.raises(ValueError, match="unfinished"):
            load_folder(tmp_path)
    heal(shrunk, teacher, tmp_path)
    assert len(saves) == 6 + 2
    assert contents(tmp_path) == contents(healed)


def in_two_processes(tmp_path, flags, program=PROGRAM):
    (tmp_path / "program.py").write_text(program)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    done = subprocess.run(
        [sys.executable, *launch.split(), "program.py", *flags],
        env=os.environ | loopback | {"PYTHONPATH": str(ROOT / "python"), "OMP_NUM_THREADS": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_processes_give_the_result_of_one(shrunk, healed, teacher, tmp_path):
    printed = in_two_processes(tmp_path, arguments(shrunk, teacher, "out"))
    assert printed.count("Healing trained") == 1
    assert weights(tmp_path / "out") != weights(healed)  # The sums were split.
    torch.testing.assert_close(tensors(tmp_path / "out"), tensors(healed), rtol=1e-4, atol=1e-5)


RANKS = """
import pathlib, torch
from hyperexpert.pipeline.ranks import all_ranks, process_group

def fail():
    raise ValueError("no room")

with process_group(torch.device("cpu")):
    ranks = all_ranks()
    threads = ranks.from_first(torch.get_num_threads), torch.get_num_threads()
    try:
        ranks.from_first(fail)
    except (ValueError, RuntimeError) as error:
        pathlib.Path(f"rank {ranks.rank}").write_text(f"{threads} {error}")
"""


def test_the_first_process_alone_has_all_threads_and_its_error_reaches_all(tmp_path):
    in_two_processes(tmp_path, [], RANKS)
    said = [(tmp_path / f"rank {rank}").read_text() for rank in range(2)]
    assert said == ["(2, 1) no room", "(2, 1) the first process failed: no room"]


class DeviceWithoutFloat64(TorchFunctionMode):
    """Stands in for MPS: what is made beside another tensor, or on a named device, is on it."""

    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        out = function(*arguments, **(keywords or {}))
        placed = function.__name__.startswith("new_") or "device" in (keywords or {})
        assert not (placed and getattr(out, "dtype", None) == torch.float64), function
        return out


def test_healing_makes_no_float64_on_the_models_device(shrunk, teacher, tmp_path):
    with DeviceWithoutFloat64():
        heal(shrunk, teacher, tmp_path, "--tokens", 256, "--passes", 1)
    assert len(healings(tmp_path)) == 1


def test_two_processes_shrink_and_heal_as_one_does(tmp_path, monkeypatch):
    teacher = teacher_in(tmp_path / "teacher")
    flags = ["shrink", teacher, "--keep", "0.5", "--tokens", "3000", "--heal", "512", "--out"]
    assert in_two_processes(tmp_path, [*flags, "two"]).count("Report:") == 1
    monkeypatch.setattr(rounds, "ROUND_TOKENS", ROUND_TOKENS)
    main([*flags, str(tmp_path / "one")])
    one, two = tensors(tmp_path / "one"), tensors(tmp_path / "two")
    torch.testing.assert_close(two, one, rtol=1e-4, atol=1e-5)


def test_a_portable_folder_heals_on_the_users_text_in_one_command_or_two(teacher, text, tmp_path):
    flags = ["--portable", "--text", text, "--passes", 0]
    shrink(teacher, tmp_path / "stock", *flags)
    defaults = ["--passes", 1, "--batch", HealOptions.batch, "--lr", HealOptions.lr]
    heal(tmp_path / "stock", teacher, tmp_path / "out", "--text", text, "--tokens", 512, *defaults)
    shrink(teacher, tmp_path / "both", *flags, "--heal", 512)
    assert weights(tmp_path / "both") == weights(tmp_path / "out")
    before, after = tensors(tmp_path / "stock"), tensors(tmp_path / "out")
    assert changed(before, after) == {key for key in before if ".mlp." in key}
    assert "hyperexpert" not in (tmp_path / "out/config.json").read_text()


def test_lm_eval_scores_a_folder_with_a_generator(healed, tmp_path):
    pytest.importorskip("lm_eval")
    words = ["one two", "three", "four five six"]
    (tmp_path / "words.jsonl").write_text("\n".join(json.dumps({"text": w}) for w in words))
    task = {"task": "words", "dataset_path": "json", "test_split": "train"}
    task |= {"dataset_kwargs": {"data_files": "words.jsonl"}, "output_type": "loglikelihood"}
    task |= {"doc_to_text": "say", "doc_to_target": " {{text}}", "target_delimiter": ""}
    (tmp_path / "words.yaml").write_text(json.dumps(task))
    model = f"pretrained={healed},trust_remote_code=True"
    flags = "--model hf --device cpu --include_path . --tasks words --output_path scores"
    offline = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "lm_eval", *flags.split(), "--model_args", model]
    subprocess.run(command, env=os.environ | offline, cwd=tmp_path, check=True)

    (scores,) = (tmp_path / "scores").rglob("results*.json")
    found = json.loads(scores.read_text())["results"]["words"]["perplexity,none"]
    student, losses = load_folder(healed), []
    assert any(".g_u." in name for name in student.state_dict())
    for word in words:
        ids = torch.cat([torch.tensor([VOCABULARY.index("<bos>")]), encode(f"say {word}")])
        logits = student(ids[None]).logits[0, 3:-1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[4:], reduction="sum").item())
    assert math.log(found) == pytest.approx(sum(losses) / len(losses), 1e-4)


@pytest.mark.parametrize("count", [1, 2, 7])
def test_rounds_share_out_the_users_text(count, monkeypatch):
    monkeypatch.setattr(rounds, "STRETCH", 5)
    letters = "".join(map(chr, range(100, 240)))
    documents = [letters[:3], letters[3:90], letters[90:]]
    shares = ["".join(rounds.share_of_text(documents, share, count)) for share in range(count)]
    assert sorted("".join(shares)) == list(letters)
    assert {len(share) for share in shares} == {len(letters) // count}


def test_what_cannot_be_healed_is_refused(shrunk, healed, teacher, tmp_path, monkeypatch):
    out, kept = tmp_path / "out", shutil.copytree(healed, tmp_path / "kept")
    cases = {
        "no shrink.json, and no block that differs": (teacher, teacher, out),
        "no model folder": (tmp_path / "missing", teacher, out),
        "has other weights": (shrunk, teacher_in(tmp_path / "other", scale=-1), out),
        "model's own folder": (shrunk, teacher, shrunk, "--overwrite"),
        "teacher's own folder": (shrunk, teacher, teacher, "--overwrite"),
        "holds something else": (shrunk, teacher, tmp_path, "--overwrite"),
        "--lr must be finite": (shrunk, teacher, out, "--lr", "nan"),
        "--tokens must be at least": (shrunk, teacher, out, "--tokens", 9),
        "and at most 1,000,000,000,000": (shrunk, teacher, out, "--tokens", 10**16),
        "--passes must be at most 1 ": (shrunk, teacher, out, "--tokens", 10**12),
        "batch was 160": (shrunk, teacher, kept, "--batch", 64),
        "input was": (healed, teacher, kept),
    }
    for error, given in cases.items():
        with pytest.raises(ValueError, match=error):
            heal(*given)
    with pytest.raises(ValueError, match="--heal must be at least 256"):
        shrink(teacher, out, "--heal", 9)
    monkeypatch.setattr("hyperexpert._engine.total_memory", lambda: 1000)
    with pytest.raises(ValueError, match="healing holds both models"):
        heal(shrunk, teacher, out)
    assert not out.exists()
    assert contents(kept) == contents(healed)
