"""From a text to a spliced MicroDeepSeek, through the example programs as users run them."""

import json
import math
import random
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from distill_runs import ENVIRONMENT, contents, logged_step
from micro_deepseek import Config, MicroDeepSeek
from safetensors import safe_open
from safetensors.torch import load_file, load_model
from test_distill import DISTILL

pytestmark = pytest.mark.skipif(not DISTILL.exists(), reason=f"{DISTILL} is not built")

SIZES = "--n-layer 2 --n-head 2 --n-embd 32 --block-size 16"


def command(program, flags="", **paths):
    named = [part for flag, path in paths.items() for part in (f"--{flag}", path)]
    return [DISTILL.with_name(program), *flags.split(), *named]


def run(program, flags="", error=None, launcher=(), **paths):
    """Runs it to its end, which must be success or else the error given. Returns its output."""
    line = [*launcher, *command(program, flags, **paths)]
    done = subprocess.run(line, env=ENVIRONMENT, capture_output=True, timeout=300, check=False)
    message = done.stderr.decode()
    assert (done.returncode > 0, done.returncode == 0) == (bool(error), not error), message
    assert (error or "") in message
    return done.stdout.decode("latin-1")


def cross_entropies(table):
    rows = re.findall(r"^(\S.*?) +(\d\.\d{4}) ", table, flags=re.MULTILINE)
    return {name: float(value) for name, value in rows}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("runs é")


@pytest.fixture(scope="module")
def text(home):
    words = [b"the ", b"<script> ", b"king\r\n", b"caf\xe9 ", b"speaks ", b"\x01\xff ", b"& "]
    path = home / "<b> & text.txt"
    path.write_bytes(b"".join(random.Random(0).choices(words, k=5000)))
    return path


@pytest.fixture(scope="module")
def teacher(home, text):
    run("train_lm", f"{SIZES} --dropout 0 --steps 300 --lr 5e-3", text=text, out=home / "teacher")
    return home / "teacher"


@pytest.fixture(scope="module")
def cache(home, text, teacher):
    run("capture", "--tokens 10000", model=teacher, text=text, out=home / "cache")
    return home / "cache"


@pytest.fixture(scope="module")
def experts(home, cache):
    run("distill", "--c 4 --b 16 --steps 100 --normalize", cache=cache, out=home / "experts")
    return home / "experts"


@pytest.fixture(scope="module")
def twin(teacher):
    model = MicroDeepSeek(Config(256, 16, n_layer=2, n_head=2, n_embd=32, dropout=0))
    load_model(model, teacher / "model.safetensors")
    return model.requires_grad_(False)


def test_pytorch_finds_the_held_out_cross_entropy(text, teacher, twin):
    ids = torch.tensor(list(text.read_bytes()))
    held_out = ids[len(ids) * 9 // 10 :]
    windows = zip(held_out[:-1].split(16), held_out[1:].split(16), strict=True)
    total = sum(len(x) * twin(x[None], y[None]).cross_entropy.item() for x, y in windows)
    result = json.loads((teacher / "metrics.jsonl").read_text().splitlines()[-1])
    assert result["cross_entropy"] == pytest.approx(total / (len(held_out) - 1), 1e-4)
    assert result["cross_entropy"] < math.log(256) / 5
    assert text.name in "".join(ElementTree.parse(teacher / "report.html").getroot().itertext())


def test_a_cache_holds_what_the_block_does(cache, twin):
    for layer, block in enumerate(twin.blocks):
        shards = [load_file(path) for path in sorted((cache / f"layer_{layer}").iterdir())]
        assert sum(len(shard["x"]) for shard in shards) == 10000
        x, y, offsets = (shards[0][name] for name in ("x", "y", "offsets"))
        assert offsets.tolist() == list(range(0, len(x), 16))
        torch.testing.assert_close(y, x + block.moe(block.ln2(x[None]))[0][0], rtol=1e-4, atol=1e-4)


def test_greedy_text_is_pytorchs_and_a_seed_repeats(teacher, experts, twin):
    greedy = run("generate", "--prompt the --temperature 0 --max-new-tokens 40", model=teacher)
    expected = twin.generate(torch.tensor([list(b"the")]), 40, temperature=0)
    assert greedy.encode("latin-1") == bytes(expected[0].tolist()) + b"\n"
    one, same, other = (
        run("generate", f"--prompt the --top-p 0.9 --seed {seed}", model=teacher, experts=experts)
        for seed in (1, 1, 2)
    )
    assert one == same != other


def test_experts_beat_no_blocks_and_finetuning_helps(text, teacher, experts, tmp_path):
    report = tmp_path / "report.html"
    table = cross_entropies(
        run("evaluate", model=teacher, text=text, experts=experts, report=report)
    )
    assert list(table) == [
        "teacher",
        "block 0 replaced",
        "block 1 replaced",
        "all replaced",
        "blocks removed",
    ]
    assert table["all replaced"] < table["blocks removed"]
    assert ElementTree.parse(report).find(".//{*}script") is None

    run("finetune", "--steps 60", model=teacher, text=text, experts=experts, out=tmp_path / "tuned")
    tuned = cross_entropies(run("evaluate", model=teacher, text=text, experts=tmp_path / "tuned"))
    assert tuned["teacher"] == table["teacher"]
    assert tuned["all replaced"] < table["all replaced"]


def test_mistakes_are_named(text, teacher, cache, experts, tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    run("train_lm", text=tmp_path / "short.txt", out=tmp_path / "a", error="it has 9 bytes")
    run("train_lm", text=tmp_path / "absent", out=tmp_path / "a", error="cannot read")
    run("train_lm", "--n-head 3", text=text, out=tmp_path / "a", error="n_head")
    run("train_lm", "--top-k 5", text=text, out=tmp_path / "a", error="top_k is 5")
    run("train_lm", "--lr inf", text=text, out=tmp_path / "a", error="--lr: must be finite")
    run("train_lm", SIZES, text=text, out=teacher, error="--overwrite")
    run("capture", "--layers 2", model=teacher, text=text, out=tmp_path / "a", error="no layer 2")
    run("capture", model=teacher, text=text, out=cache, error="already holds a cache")
    run("generate", model=teacher, prompt="", error="prompt")
    run("generate", "--prompt a --temperature -1", model=teacher, error="temperature")
    assert not (tmp_path / "a").exists()

    run("train_lm", "--n-embd 16 --steps 1", text=text, out=tmp_path / "narrow")
    run("evaluate", model=tmp_path / "narrow", text=text, experts=experts, error="d = 32")
    run("evaluate", model=tmp_path / "narrow", text=text, report=text, error="no .html page")


def test_routing_flags_reach_the_model_and_one_renormalised_expert_gets_a_note(text, tmp_path):
    flags = f"{SIZES} --steps 1 --top-k 1 --overwrite"
    assert "add --no-renormalize" in run("train_lm", flags, text=text, out=tmp_path)
    flags += " --no-renormalize --balance-loss 0.5 --sigmoid-scores --gated --shared 1 --hidden 10"
    assert "note" not in run("train_lm", flags, text=text, out=tmp_path)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        names = ["routing.renormalize", "routing.balance_loss", "routing.sigmoid_scores"]
        saved = [file.metadata()[name] for name in [*names, "experts.gated", "experts.shared"]]
    assert saved == ["false", "0.5", "true", "true", "1"]
    weights = load_file(tmp_path / "model.safetensors")
    assert weights["blocks.0.moe.experts.0.fc1.weight"].shape == (10, 32)
    assert weights["blocks.0.moe.shared_experts.fc1.weight"].shape == (10, 32)
    run("evaluate", model=tmp_path, text=text)


@pytest.mark.parametrize(
    ("encoding", "end", "note"),
    [
        ("utf-8", "\n", ""),
        ("utf-8-sig", "\n", "byte order mark"),
        ("utf-8", "\r\n", "CRLF"),
    ],
)
def test_bytes_that_an_editor_hides_get_a_note(teacher, tmp_path, encoding, end, note):
    (tmp_path / "text").write_bytes((f"the king{end}" * 30).encode(encoding))
    line = command("evaluate", model=teacher, text=tmp_path / "text")
    said = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    assert note in said
    assert bool(said) == bool(note)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"])
def test_text_with_nul_bytes_is_refused_before_anything_is_written(tmp_path, encoding):
    (tmp_path / "text").write_bytes(("the king\n" * 30).encode(encoding))
    error = "UTF-16, UTF-32 or not text. Save it as UTF-8"
    run("train_lm", SIZES, error=error, text=tmp_path / "text", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="threads are counted in /proc")
def test_threads_follow_the_jobs_allocation(text, tmp_path):
    environment = {k: v for k, v in ENVIRONMENT.items() if k != "OMP_NUM_THREADS"}
    environment |= {"SLURM_CPUS_PER_TASK": "1"}
    line = command("train_lm", "--steps 200 --batch 4", text=text, out=tmp_path)
    with subprocess.Popen(line, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not logged_step(tmp_path):
            time.sleep(0.001)
        threads = list(Path(f"/proc/{process.pid}/task").iterdir())
        process.kill()
    assert len(threads) == 1


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_kills_leave_the_same_bits(text, tmp_path, dtype):
    flags = f"{SIZES} --dtype {dtype} --batch 4 --steps 150 --checkpoint-every 3 --resume"
    out = tmp_path / "out"
    run("train_lm", flags, text=text, out=tmp_path / "whole")
    line = command("train_lm", flags, text=text, out=out)
    for kill, step in enumerate(range(5, 105, 5)):
        with subprocess.Popen(line, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and logged_step(out) < step:
                time.sleep(0.0002)
            process.send_signal(signal.SIGKILL if kill % 7 else signal.SIGTERM)
    run("train_lm", f"{flags} --seed 1", text=text, out=out, error="seed was")
    run("train_lm", flags, text=text, out=out)
    assert contents(out) == contents(tmp_path / "whole")


def test_three_ranks_end_with_the_weights_of_one(text, tmp_path):
    if not (shutil.which("mpirun") and b"libmpi" in DISTILL.read_bytes()):
        pytest.skip("train_lm was built without MPI")
    flags = f"{SIZES} --dropout 0 --batch 5 --steps 10"
    run("train_lm", flags, text=text, out=tmp_path / "one")
    mpirun = ["mpirun", "--oversubscribe", "-np", "3"]
    printed = run("train_lm", flags, launcher=mpirun, text=text, out=tmp_path / "three")
    assert printed.count("Report:") == 1
    one, three = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "three"))
    torch.testing.assert_close(three, one, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("program", ["own_loop", "own_layer"])
def test_a_short_example_learns(program):
    losses = [float(line.split()[-1]) for line in run(program).splitlines()]
    assert losses[-1] < losses[0] / 2


def test_ones_own_student_learns(cache):
    line = [DISTILL.with_name("own_student"), cache / "layer_0"]
    printed = subprocess.run(line, env=ENVIRONMENT, capture_output=True, check=True).stdout
    assert float(printed.split()[-1]) < 0.1
