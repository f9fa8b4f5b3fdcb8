"""The hyperexpert command as users run it: to its end, killed, and on bad input."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from commands import Killed, contents, evaluate, page_text, shrink, teacher_in, weights
from hyperexpert.cli import evaluate as cli
from hyperexpert.cli.main import main
from hyperexpert.evaluation.baselines import Usage, _dropping
from hyperexpert.evaluation.quantization import rounded
from hyperexpert.evaluation.variants import measure
from hyperexpert.files import folder_lock
from hyperexpert.folder import load_folder
from hyperexpert.models.weights import count_values, read_block
from hyperexpert.output import folder as output
from hyperexpert.pipeline import workspace
from hyperexpert.pipeline.memory import MemoryPlan
from hyperexpert.runtime import staging
from tiny import ROOT, tiny_model

# After the command, the flags of the pages that hold a large tensor.
PAGE_FLAGS = """
import sys, torch
from hyperexpert.cli.main import main
main(sys.argv[1:])
tensor = torch.empty(1 << 24)
for first, *rest in map(str.split, open("/proc/self/smaps")):
    if not first.endswith(":"):
        start, end = (int(address, 16) for address in first.split("-"))
    elif first == "VmFlags:" and start <= tensor.data_ptr() < end:
        print(*rest)
"""
STRANGER = """
import sys
sys.modules["hyperexpert"] = None  # Importing it now fails.
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
chat = [{"role": "user", "content": "hi"}]
prompt = AutoTokenizer.from_pretrained("out").apply_chat_template(chat, return_tensors="pt")
ids = model.generate(**prompt, max_new_tokens=4, do_sample=False)
torch.save((ids, model(ids).logits), "answer.pt")
model.generation_config.do_sample = True  # Or transformers refuses the teacher's temperature.
model.save_pretrained("again")
"""


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return teacher_in(tmp_path_factory.mktemp("teacher <b> é"))


@pytest.fixture(scope="module")
def finished(teacher, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    shrink(teacher, out)
    return out


def test_the_folder_loads_where_the_package_does_not(teacher, tmp_path, monkeypatch):
    flags = ["shrink", teacher, "--keep", "0.6", "--generator", "0.1", "--out", "out"]
    done = subprocess.run(
        [sys.executable, "-m", "hyperexpert", *flags],
        env=os.environ | {"PYTHONPATH": str(ROOT / "python"), "OMP_NUM_THREADS": "1"},
        cwd=tmp_path,
        check=True,
        capture_output=True,
        text=True,
    )
    assert "left" in done.stderr
    assert "The generator has" in done.stdout
    out = tmp_path / "out"
    names = {path.name for path in out.iterdir()}
    assert {"README.md", "generation_config.json", "chat_template.jinja"} <= names
    assert not any(name.startswith(".") for name in names)
    assert "teacher <b> é" in page_text(out)
    assert not any(os.fsencode(teacher) in data for data in contents(out).values())

    subprocess.run([sys.executable, "-I", "-c", STRANGER], cwd=tmp_path, check=True)
    ids, logits = torch.load(tmp_path / "answer.pt")
    torch.testing.assert_close(load_folder(out)(ids).logits, logits)
    monkeypatch.setattr("hyperexpert.ops.suits_engine", lambda *_: False)
    assert torch.equal(load_folder(out)(ids).logits, logits)
    assert weights(tmp_path / "again") == weights(out)


def test_evaluate_gives_the_figures_of_a_plain_forward_pass(finished, teacher, text, capsys):
    found = evaluate(capsys, finished, teacher, "--text", text, "--tokens", 2000, "--context", 21)
    ids = hf.AutoTokenizer.from_pretrained(teacher).encode(text.read_text())[1:]
    ids = torch.nn.functional.pad(torch.tensor(ids).view(-1, 20), (1, 0), value=2)
    with torch.no_grad():
        ours, theirs = (load_folder(name)(ids, labels=ids) for name in (finished, teacher))
    given, wanted = ours.logits.log_softmax(-1), theirs.logits.log_softmax(-1)
    assert found["tokens"] == ids.numel()
    assert found["kl"] == pytest.approx(
        (wanted.exp() * (wanted - given)).sum(-1).mean().item(), 1e-3
    )
    same = given.argmax(-1) == wanted.argmax(-1)
    assert found["top1_agreement"] == pytest.approx(same.float().mean().item(), 1e-2)
    assert found["cross_entropy"] == pytest.approx(ours.loss.item(), 1e-4)
    assert found["teacher"]["cross_entropy"] == pytest.approx(theirs.loss.item(), 1e-4)
    assert found["bytes"] == 4 * load_folder(finished).num_parameters() < found["teacher"]["bytes"]
    assert found["tokens_per_second"] > 0


@pytest.mark.parametrize("name", ["gpt2", "granitemoe"])
def test_baselines_have_the_models_size(name, tmp_path, capsys):
    teacher, out = teacher_in(tmp_path / "teacher", name), tmp_path / "out"
    shrink(teacher, out, "--keep", 0.67)  # Two of its three blocks.
    found = evaluate(capsys, out, teacher, "--baselines", "--tokens", 512)
    rows = {row["name"]: row for row in found["baselines"]}
    assert len(rows) == (13 if name == "granitemoe" else 7)
    for row in (row for title, row in rows.items() if "bits" not in title):
        assert row["parameters"] == pytest.approx(found["parameters"], rel=0.1)
        assert row["kl"] > 0
    assert found["kl"] < rows["activation-aware pruning"]["kl"]
    fine, coarse = rows["teacher at 8 bits"], rows["teacher at 4 bits"]
    assert 0 < 20 * fine["kl"] < coarse["kl"]
    assert coarse["bytes"] < fine["bytes"] < found["teacher"]["bytes"]
    assert "whole blocks removed" in page_text(out)
    assert evaluate(capsys, out, teacher, "--tokens", 512)["kl"] == found["kl"]


def test_context_is_the_length_of_the_teachers_own_windows_too(
    finished, teacher, monkeypatch, capsys
):
    batches = []
    monkeypatch.setattr(cli, "measure", lambda v, b, s: batches.extend(b) or measure(v, b, s))
    evaluate(capsys, finished, teacher, "--tokens", 512, "--context", 12)
    examples = [example for batch in batches for example in batch.examples]
    plain = [len(example.ids) for example in examples if not example.answer]
    assert max(len(example.ids) for example in examples) == 12
    assert plain.count(12) >= len(plain) - 1 > 0
    with pytest.raises(ValueError, match="--context is 33"):
        evaluate(capsys, finished, teacher, "--context", 33)


def test_sizes_beyond_any_machine_are_refused(finished, teacher, capsys):
    with pytest.raises(OSError, match="evaluating 1,000,000,000,000 tokens needs"):
        evaluate(capsys, finished, teacher, "--tokens", 10**12)
    for size in ("infGB", "nanGB"):
        with pytest.raises(SystemExit):
            evaluate(capsys, finished, teacher, "--max-memory", size)
        assert f"'{size}' is not a size" in capsys.readouterr().err


def test_each_way_of_dropping_experts_keeps_its_own_best():
    block = read_block(tiny_model("mixtral"), 0)
    visits = {f"experts.{n}": count for n, count in enumerate([100, 50, 2, 1])}
    usage = Usage(visits=visits, sizes=dict(zip(visits, [10.0, 40.0, 8.0, 1.0], strict=True)))
    made = _dropping(block, usage, count_values(block) // 4)
    kept = [
        list(made[f"experts dropped by {by}"].experts)
        for by in ("frequency", "total output", "REAP")
    ]
    assert kept == [["0"], ["1"], ["2"]]


def test_rounding_is_to_the_nearest_of_a_groups_steps():
    weights = torch.tensor([[-8.0, 0.4, 0.6, 7.9] + [0.0] * 28 + [4.0, -1.3]])
    assert rounded(weights, 4).tolist() == [[-8, 0, 1, 7] + [0] * 28 + [4, -1.5]]


def test_evaluate_refuses_another_teacher(finished, tmp_path):
    with pytest.raises(ValueError, match="has other weights"):
        main(["evaluate", str(finished), "--teacher", teacher_in(tmp_path, scale=-1)])


def test_text_may_be_a_folder_of_plain_files_and_chats(teacher, finished, text, tmp_path):
    (tmp_path / "texts").mkdir()
    shutil.copy(text, tmp_path / "texts")
    chat = {"messages": [{"role": "user", "content": "how do you do"}]}
    (tmp_path / "texts/chats.jsonl").write_text(f"{json.dumps(chat)}\r\n" * 9, "utf-8-sig")
    shrink(teacher, tmp_path / "out", "--text", tmp_path / "texts")
    assert weights(tmp_path / "out") != weights(finished)
    with pytest.raises(ValueError, match="text was"):
        shrink(teacher, tmp_path / "out", "--text", text)


def test_activations_on_disk_give_the_same_bits(teacher, finished, tmp_path, monkeypatch):
    plan = MemoryPlan(on_disk=False, activations=0)
    monkeypatch.setattr("hyperexpert.cli.shrink.plan_shrinking", lambda *_: plan)
    shrink(teacher, tmp_path)
    assert weights(tmp_path) == weights(finished)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--keep 0", "--keep must be between 0 and 1"),
        ("--keep 1", "--keep must be between 0 and 1"),
        ("--keep 75", "such as 0.75, but is 75"),
        ("--keep nan", "--keep must be"),
        ("--keep 0.001", "the narrowest blocks need"),
        ("--max-kl inf", "--max-kl must be finite"),
        ("--layers 1-3", "no layer 3"),
        ("--layers 1 --portable", "takes no --layers"),
        ("--portable --generator 0.1", "has no --generator"),
        ("--passes -1", "--passes must be"),
        ("--heal 10000000000000000", "--heal must be at most"),
        ("--text missing.txt", "missing.txt"),
        ("--max-memory 1MiB", "of memory"),
    ],
)
def test_bad_flags_are_refused_before_any_weight_is_read(teacher, tmp_path, flags, error):
    bare = shutil.copytree(teacher, tmp_path / "bare", ignore=shutil.ignore_patterns("model*"))
    with pytest.raises((ValueError, OSError), match=error):
        shrink(str(bare), tmp_path / "out", *flags.split())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("config", "error"),
    [(hf.T5Config(), "not a causal language model"), (hf.BloomConfig(), "unknown model family")],
)
def test_other_models_are_refused(config, error, tmp_path):
    config.save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match=error):
        shrink(str(tmp_path / "model"), tmp_path / "out")


def test_a_folder_of_something_else_is_left_alone(teacher, tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    for out in (tmp_path, teacher):
        with pytest.raises(ValueError, match=r"holds something else|teacher's own folder"):
            shrink(teacher, out, "--overwrite")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_full_disk_and_a_second_run_are_refused(teacher, tmp_path, monkeypatch):
    with folder_lock(tmp_path), pytest.raises(OSError, match="another run"):
        shrink(teacher, tmp_path)
    monkeypatch.setattr("hyperexpert.files.free_bytes", lambda _: 1000)
    with pytest.raises(OSError, match="no room"):
        shrink(teacher, tmp_path)


def test_a_finished_folder_is_not_made_again(teacher, finished, tmp_path, capsys):
    out = shutil.copytree(finished, tmp_path / "out")
    shrink(teacher, out)
    assert "finished earlier" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"keep was 0\.5, but is now 0\.6"):
        shrink(teacher, out, "--keep", 0.6)
    with pytest.raises(ValueError, match="teacher was"):
        shrink(teacher_in(tmp_path / "other", scale=-1), out)
    assert contents(out) == contents(finished)


@pytest.mark.parametrize("seed", range(3))
def test_after_any_history_a_folder_is_one_whole_run_or_refused(
    teacher, finished, tmp_path, monkeypatch, seed
):
    """Runs die at a random one of their writes, renames and removals."""
    pick, out = random.Random(seed), tmp_path / "out"
    shrink(teacher, tmp_path / "other", "--keep", 0.7)
    whole = {0.5: weights(finished), 0.7: weights(tmp_path / "other")}
    left = [0]

    def mortal(function):
        def call(*arguments, **keywords):
            left[0] -= 1
            if left[0] == 0:
                raise Killed
            return function(*arguments, **keywords)

        return call

    for module, name in ((workspace, "save_piece"), (output, "save_text"), (staging, "sync")):
        monkeypatch.setattr(module, name, mortal(getattr(module, name)))
    monkeypatch.setattr(shutil, "rmtree", mortal(shutil.rmtree))
    for _ in range(8):
        keep, left[0] = pick.choice([0.5, 0.7]), pick.randint(1, 30)
        if pick.random() < 0.2:
            (out / "model.safetensors").unlink(missing_ok=True)
        try:
            shrink(teacher, out, "--keep", keep, *pick.choice([[], ["--overwrite"]]))
            assert weights(out) == whole[keep]
        except Killed:
            pass
        except ValueError as error:
            assert "--overwrite" in str(error)
        try:
            hf.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
        except (OSError, ValueError):
            continue
        record = json.loads((out / "shrink.json").read_text())
        assert weights(out) == whole[record["options"]["keep"]]
    left[0] = -1
    shrink(teacher, out, "--overwrite")
    assert weights(out) == whole[0.5]
    assert contents(out).keys() == contents(finished).keys()


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the system has no huge pages"
)
def test_large_tensors_ask_for_huge_pages(tmp_path):
    """PyTorch decides at its first tensor, so no import may make one."""
    flags = ["shrink", teacher_in(tmp_path / "t"), "--keep=0.5", "--tokens=512", "--out=small"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    environment.pop("THP_MEM_ALLOC_ENABLE", None)
    command = [sys.executable, "-c", PAGE_FLAGS, *flags]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert "hg" in printed.splitlines()[-1].split()
