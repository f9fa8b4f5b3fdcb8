"""Every kind of save in C++, stopped at each of its writes: see tests/programs/save_probe.cpp."""

import itertools
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from decoder_runs import PROGRAMS, needs_programs, random_model, run, saved
from safetensors.torch import load_file
from tiny import LLAMA

pytestmark = needs_programs
SECRET = b"the user's own"
STEMS = ["notes", "ids", "train", "vocab_test", "my_config", "tokenizer_eval", "license_keys"]
SUFFIXES = ["", ".txt", ".json", ".jsonl", ".csv", ".npy", ".py", ".md", ".jinja", ".safetensors"]


@pytest.fixture(scope="module")
def stopper(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("it needs LD_PRELOAD")
    library = tmp_path_factory.mktemp("stopper") / "stop_at_write.so"
    source = Path(__file__).with_name("stop_at_write.cpp")
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return library


def teacher(folder, width, files, rng):
    """With those files, which differ from any other teacher's, and with foreign ones."""
    config = hf.LlamaConfig(**LLAMA | {"intermediate_size": width, "num_hidden_layers": 1})
    torch.manual_seed(width)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    contents = {name: f"{name} of {width}".encode() for name in files}
    for _ in range(12):
        place = rng.choice(["", "", "", ".", "data/", ".git/", "LICENSES/more/"])
        contents[place + rng.choice(STEMS) + rng.choice(SUFFIXES)] = SECRET
    for name, content in (contents | {"data/tokenizer.json": SECRET}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def as_read(folder):
    """What a reader finds under the names that are not hidden."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(n): (folder / n).read_bytes() for n in names if not str(n).startswith(".")}


@pytest.mark.parametrize(
    ("earlier", "kind"),
    [
        (None, "folder"),
        ("shards", "folder"),
        ("folder", "shards"),
        ("teacher", "overwrite"),
        *((kind, kind) for kind in ("weights", "checkpoint", "npy")),
    ],
)
def test_a_stopped_save_leaves_the_old_model_or_the_new(earlier, kind, stopper, tmp_path):
    rng = random.Random(f"{earlier} {kind}")
    first = teacher(tmp_path / "first", 24, ["tokenizer.json", "chat_template.jinja"], rng)
    names = ["tokenizer.json", "additional_chat_templates/tools.jinja"]
    second = teacher(tmp_path / "second", 16, names, rng)
    start, out, mark = tmp_path / "start", tmp_path / "out", tmp_path / "mark"
    if earlier == "teacher":
        shutil.copytree(first, start)
    else:
        start.mkdir()
        if earlier:
            run("save_probe", first, start, earlier)
    old = as_read(start)

    def save(way, call):
        """Its status, and whether it made that many calls."""
        mark.unlink(missing_ok=True)
        stop = {"LD_PRELOAD": stopper, "STOP_BY": way, "STOP_AT": str(call), "STOP_MARK": mark}
        command = [PROGRAMS / "save_probe", second, out, kind]
        done = subprocess.run(command, env=os.environ | stop, capture_output=True, check=False)
        return done.returncode, mark.exists()

    def afresh():
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(start, out)

    afresh()
    assert save("fat", 10**6) == (0, False)
    new = as_read(out)
    assert new != old
    assert all(old.get(name) == SECRET for name, content in new.items() if SECRET in content)
    assert all(new[name] == SECRET for name, content in old.items() if content == SECRET)
    assert "file" in new or {*names} <= new.keys()
    assert "chat_template.jinja" not in new
    hidden = {*out.glob(".*")}
    assert {path.name for path in hidden} == {path.name for path in start.glob(".*")}

    for way, failure in (("kill", 99), ("full", 1)):
        for call in itertools.count(1):
            afresh()
            status, was_stopped = save(way, call)
            assert status in (0, failure)
            assert as_read(out) in ([old, new] if status else [new]), (way, call)
            if not was_stopped:
                break
            if way == "full" and {*out.glob(".*")} == hidden:
                continue  # It left nothing for the next save to clear away.
            assert save(way, 10**6) == (0, False)
            assert as_read(out) == new, (way, call)
            assert {*out.glob(".*")} == hidden
            assert not any(path.is_symlink() for path in out.rglob("*"))
        assert call > 3


def test_the_stored_dtype_keeps_fp16_bit_for_bit(tmp_path):
    folder = saved(random_model("gemma3-multimodal").half(), tmp_path)
    run("save_probe", folder, tmp_path / "out", "stored")
    ours, theirs = (load_file(path / "model.safetensors") for path in (tmp_path / "out", folder))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert hf.AutoConfig.from_pretrained(tmp_path / "out").dtype == torch.float16
