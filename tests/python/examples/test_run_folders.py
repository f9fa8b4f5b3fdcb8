"""Nothing is lost or mixed in an output folder, whatever happens to the runs that write it."""

import fcntl
import os
import random
import resource
import shutil
import signal
import subprocess
import time

import pytest
import torch
from distill_runs import ENVIRONMENT, command, contents, distill, interrupt, logged_step
from hyperexpert.distilling.runs import finished_layers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from test_distill import DISTILL
from test_language_programs import cross_entropies, run
from test_stored_runs import RUNS

pytestmark = pytest.mark.skipif(not DISTILL.exists(), reason=f"{DISTILL} is not built")

TEACHER = {"model": RUNS / "teacher", "text": RUNS / "text.txt"}
TINY = "--n-layer 2 --n-head 1 --n-embd 4 --block-size 8 --batch 2"
FLAGS = "--c 2 --b 4 --batch 16 --steps 40"


@pytest.fixture
def cache(tmp_path):
    run("capture", **TEACHER, out=tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def out(cache, tmp_path):
    distill(cache, tmp_path / "out", f"{FLAGS} --baseline")
    return tmp_path / "out"


def metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def rewrite(path, change):
    save_file(change({k: v.clone() for k, v in load_file(path).items()}), path, metadata(path))


def experts_in(folder):
    return [path.read_bytes() for path in sorted(folder.glob("layer_*/expert.safetensors"))]


def test_what_is_not_finite_is_never_saved_or_reported(out, tmp_path):
    for flags in ("--steps 2 --lr 1e30", "--steps 1 --lr 1e39"):
        run(
            "train_lm",
            f"{TINY} {flags} --overwrite",
            text=TEACHER["text"],
            out=tmp_path / "lm",
            error="not finite",
        )
        run("finetune", flags, **TEACHER, experts=out, out=tmp_path / "tuned", error="not finite")
    assert not (tmp_path / "lm/model.safetensors").exists()
    assert not (tmp_path / "tuned").exists()

    file = out / "layer_1/expert.safetensors"
    rewrite(file, lambda tensors: {name: 1e30 * tensor.sign() for name, tensor in tensors.items()})
    assert "nan" not in run(
        "evaluate", **TEACHER, experts=out, error="'block 1 replaced' is not finite"
    )
    rewrite(file, lambda tensors: tensors | {"enc.bias": tensors["enc.bias"] * torch.nan})
    run(
        "generate",
        "--prompt a",
        model=TEACHER["model"],
        experts=out,
        error="enc.bias is not finite",
    )


def test_experts_remember_their_teacher_and_layer(cache, out, tmp_path):
    origin = metadata(cache / "layer_1/shard_000000.safetensors")
    tuned = tmp_path / "tuned"
    run("finetune", "--steps 2", **TEACHER, experts=out, out=tuned)
    for folder in (out, out / "dense", out / "linear", tuned):
        saved = metadata(folder / "layer_1/expert.safetensors")
        assert (saved["teacher"], saved["layer"]) == (origin["teacher"], "1")

    moved = shutil.copytree(TEACHER["model"], tmp_path / "moved")
    run("generate", "--prompt a", model=moved, experts=tuned)
    other = TEACHER | {"model": tmp_path / "other"}
    run("train_lm", f"{TINY} --steps 1", text=other["text"], out=other["model"])
    run("evaluate", **other, experts=out, error="another teacher")
    run("finetune", **other, experts=out, out=tmp_path / "a", error="another teacher")
    run("generate", "--prompt a", model=other["model"], experts=tuned, error="another teacher")
    shutil.copy(tuned / "layer_1/expert.safetensors", tuned / "layer_0")
    run("evaluate", **TEACHER, experts=tuned, error="another layer")

    run("capture", **other, out=tmp_path / "foreign")
    foreign = tmp_path / "foreign/layer_1/shard_000000.safetensors"
    shutil.copy(foreign, cache / "layer_1/shard_000001.safetensors")
    distill(cache, tmp_path / "a", FLAGS, error="mixes two captures")
    (cache / "layer_1/shard_000000.safetensors").unlink()
    distill(cache, tmp_path / "a", FLAGS, error="different models")
    (cache / "layer_0").rename(cache / "layer_3")
    distill(cache, tmp_path / "a", f"{FLAGS} --layers 3", error="captured from layer '0'")


def test_readers_take_padded_names_and_refuse_a_layer_without_its_expert(out):
    (out / "layer_0").rename(out / "layer_00")
    assert "block 0 replaced" in cross_entropies(run("evaluate", **TEACHER, experts=out))
    (out / "layer_1/metrics.jsonl").write_text('{"event": "train", "step": 1}\n')
    run("evaluate", **TEACHER, experts=out, error="layer_1 is unfinished")
    (out / "dense/layer_1/expert.safetensors").unlink()
    run("evaluate", **TEACHER, experts=out / "dense", error="is missing")


def test_a_resume_trains_a_deleted_expert_again(cache, out):
    before = contents(out)
    (out / "layer_1/expert.safetensors").unlink()
    assert "layer_1: finished" not in distill(cache, out, f"{FLAGS} --baseline --resume")
    assert contents(out) == before


def test_an_overwrite_leaves_nothing_of_the_run_before(cache, out, tmp_path):
    distill(cache, tmp_path / "fresh", f"{FLAGS} --seed 1")
    distill(cache, out, f"{FLAGS} --seed 1 --overwrite")
    assert contents(out) == contents(tmp_path / "fresh")
    assert not (out / "dense").exists()
    shutil.rmtree(cache / "layer_1")
    distill(cache, out, f"{FLAGS} --overwrite", error="would leave")


def test_weights_of_another_program_are_not_replaced_unasked(cache, out, tmp_path):
    tuned = tmp_path / "tuned"
    run("finetune", "--steps 2", **TEACHER, experts=out, out=tuned)
    before = contents(tuned)
    for flags in (FLAGS, f"{FLAGS} --resume"):
        distill(cache, tuned, flags, error="use --overwrite")
    assert contents(tuned) == before
    distill(cache, tuned, f"{FLAGS} --overwrite")
    assert experts_in(tuned) == experts_in(out)

    shutil.copy(TEACHER["model"] / "model.safetensors", tmp_path)
    run("train_lm", TINY, text=TEACHER["text"], out=tmp_path, error="use --overwrite")


def test_a_folder_has_one_writer_and_a_kill_frees_it(cache, out, tmp_path):
    busy = tmp_path / "busy"
    line = command(cache, busy, f"{FLAGS}000000")
    with subprocess.Popen(line, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as first:
        try:
            while first.poll() is None and not logged_step(busy / "layer_0"):
                time.sleep(0.001)
            refused = {"out": busy, "error": "another run is writing"}
            run("distill", "--overwrite", cache=cache, **refused)
            run("train_lm", TINY, text=TEACHER["text"], **refused)
            run("capture", **TEACHER, **refused)
            run("finetune", **TEACHER, experts=out, **refused)
            distill(cache / "layer_0", busy / "layer_0", "--overwrite", error=refused["error"])
        finally:
            first.kill()
    folder = os.open(busy, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(folder)
    distill(cache, busy, f"{FLAGS} --overwrite")


def test_a_run_that_cannot_start_deletes_and_trains_nothing(cache, out, tmp_path):
    before = contents(out)
    memory = (resource.RLIMIT_DATA, 600 << 20)
    distill(cache, out, "--b 4000 --batch 20000 --overwrite", limit=memory, error="out of memory")
    distill(cache, out, "--b 100000 --batch 10000000 --overwrite", error="this --batch needs")
    assert contents(out) == before

    teacher = shutil.copytree(RUNS / "stopped_teacher", tmp_path / "teacher")
    limited = ["sh", "-c", 'ulimit -d 600000 && exec "$@"', "-"]
    paths = {"text": TEACHER["text"], "out": teacher}
    flags = "--n-embd 4 --n-head 1 --block-size 8 --overwrite --batch"
    run("train_lm", f"{flags} 50000", launcher=limited, **paths, error="out of memory")
    run("train_lm", f"{flags} 1000000000000", **paths, error="this --batch needs")
    assert contents(teacher) == contents(RUNS / "stopped_teacher")

    blocked = out / "report.html/tuned"
    assert not run("finetune", **TEACHER, experts=out, out=blocked, error="cannot make the folder")
    assert not run("evaluate", **TEACHER, report=blocked, error="--report")


def test_an_interrupted_capture_is_refused_and_can_be_repeated(tmp_path):
    cache = tmp_path / "cache"
    limited = ["sh", "-c", 'ulimit -f 1 && exec "$@"', "-"]
    run("capture", launcher=limited, **TEACHER, out=cache, error="cannot write")
    distill(cache, tmp_path / "out", FLAGS, error="capture was interrupted")
    run("capture", **TEACHER, out=cache)
    distill(cache, tmp_path / "out", FLAGS)


@pytest.mark.parametrize("seed", range(3))
def test_any_history_leaves_one_whole_run_or_a_folder_that_readers_refuse(cache, tmp_path, seed):
    pick, out = random.Random(seed), tmp_path / "out"
    runs = [
        f"{FLAGS}0 --checkpoint-every 100 --seed {i} {extra}"
        for i, extra in enumerate(["--baseline", "--baseline", ""])
    ]
    for i, flags in enumerate(runs):
        distill(cache, tmp_path / str(i), flags)

    def accepted(folder):
        line = [DISTILL.with_name("generate"), "--model", TEACHER["model"], "--experts", folder]
        done = subprocess.run(
            [*line, "--prompt=a", "--max-new-tokens=1"], capture_output=True, check=False
        )
        assert done.returncode in (0, 1)
        if done.returncode and any(folder.glob("layer_*")):
            with pytest.raises(ValueError, match=r"unfinished|missing|did not finish"):
                finished_layers(folder)
        return done.returncode == 0

    wholes = 0
    for _ in range(25):
        flags = f"{pick.choice(runs)} {pick.choice(['', *2 * ['--resume', '--overwrite']])}"
        action, layer = pick.random(), out / f"layer_{pick.randrange(2)}"
        if action < 0.2:
            (
                layer
                / pick.choice(["expert.safetensors", "checkpoint.safetensors", "metrics.jsonl"])
            ).unlink(missing_ok=True)
        elif action < 0.4:
            subprocess.run(
                command(cache, out, flags), env=ENVIRONMENT, capture_output=True, check=False
            )
        else:
            step, how = pick.choice([0, 1, 150, 400]), pick.choice([signal.SIGKILL, signal.SIGTERM])

            def due(layer=layer, step=step):
                return (out / ".unfinished").exists() and logged_step(layer) >= step

            interrupt(cache, out, flags, how, due)
        whole = [part for part in (".", "dense", "linear") if accepted(out / part)]
        wholes += bool(whole)
        assert any(
            all(experts_in(out / part) == experts_in(tmp_path / str(i) / part) for part in whole)
            for i in range(len(runs))
        )
    distill(cache, out, f"{runs[0]} --overwrite")
    assert contents(out) == contents(tmp_path / "0")
    assert 0 < wholes < 25
