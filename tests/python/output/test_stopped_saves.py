"""Wherever a save stops, its folder is the old model or the new, and holds no foreign file."""

import errno
import json
import os
import random
import shutil
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from commands import QUICK, Killed, shrink, teacher_in
from hyper_expert import save_expert
from hyperexpert import load_folder
from hyperexpert.cli.main import main
from safetensors import deserialize
from tiny import write_expert

SECRET = b"for nobody's eyes"
STEMS = ["job", "notes", "ids", "train", ".env", ".git", "config_old", "tokenizer_data", "my"]
SUFFIXES = ["", ".jsonl", ".txt", ".json", ".npy", ".py", ".md", ".csv", ".jinja", ".safetensors"]
PLACES = ["", "", "", "data", ".ssh", "original", "checkpoint-5"]
WRITES = ("os.rename", "os.remove", "os.symlink", "os.link", "os.mkdir", "os.rmdir", "os.chmod")
WATCHERS = []


def _audit(event, arguments):
    if WATCHERS and (event in WRITES or (event == "open" and arguments[2] & os.O_ACCMODE)):
        watcher = WATCHERS.pop()
        watcher()  # One that raises is not called again.
        WATCHERS.append(watcher)


sys.addaudithook(_audit)


@contextmanager
def before_each_write(watcher):
    WATCHERS.append(watcher)
    try:
        yield
    finally:
        WATCHERS.clear()


def shown(folder):
    """What a reader of the folder finds. The times in a record differ from run to run."""
    paths = (path for path in folder.iterdir() if path.is_file() and path.suffix != ".partial")
    found = {path.name: path.read_bytes() for path in paths}
    if record := found.get("shrink.json"):
        found["shrink.json"] = json.loads(record) | {"seconds": None}
    for name in (name for name in found if name.endswith(".safetensors")):
        found[name] = sorted(deserialize(found[name]))  # Its metadata is in no fixed order.
    return found


def plant(folder, pick):
    for _ in range(12):
        path = folder / pick.choice(PLACES) / (pick.choice(STEMS) + pick.choice(SUFFIXES))
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(SECRET)
        path.chmod(pick.choice([0o600, 0o644]))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    shrink(teacher_in(folder / "teacher"), folder / "shrunk", *QUICK)
    return folder


def a_save(kind, made, own, pick):
    """Returns save(folder). It reads a teacher and a model that lie among foreign files."""
    teacher, shrunk = (shutil.copytree(made / name, own / name) for name in ("teacher", "shrunk"))
    plant(teacher, pick)
    plant(shrunk, pick)
    if kind == "shrink":
        return lambda out: shrink(str(teacher), out, *QUICK, "--portable", "--overwrite")
    if kind == "heal":
        flags = ["heal", shrunk, "--teacher", teacher, "--tokens", 256, "--overwrite", "--out"]
        return lambda out: main([*map(str, [*flags, out])])
    if kind == "save_expert":
        expert = write_expert(own, 0)
        return lambda out: save_expert(out / "model.safetensors", expert)
    model = load_folder(shrunk)
    model.generation_config.do_sample = True
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
    return lambda out: model.save_pretrained(out, max_shard_size="8KB")


@pytest.mark.parametrize("kind", ["shrink", "heal", "save_pretrained", "save_expert"])
def test_wherever_a_save_stops_the_folder_is_the_old_model_or_the_new(kind, made, tmp_path):
    pick, out, states, killed = random.Random(kind), tmp_path / "out", [], []
    save, old = a_save(kind, made, tmp_path, pick), shown(shutil.copytree(made / "shrunk", out))

    def note():  # A process that is killed now leaves just this.
        states.append(shown(out))
        if any(path.is_symlink() for path in out.iterdir()) and pick.random() < 0.2:
            killed.append(shutil.copytree(out, tmp_path / f"killed {len(states)}", symlinks=True))

    with before_each_write(note):
        save(out)
    new = shown(out)
    assert new != old and not any(SECRET in path.read_bytes() for path in out.rglob("*.*"))
    assert [number for number, state in enumerate(states) if state not in (old, new)] == []

    for number, stop in enumerate(pick.sample(range(len(states)), 2)):
        left, error = iter(range(stop, -1, -1)), [Killed(), OSError(errno.ENOSPC, "full")][number]

        def fail(left=left, error=error):
            if not next(left):
                raise error

        stopped = shutil.copytree(made / "shrunk", tmp_path / f"stopped {number}")
        with suppress(Killed, OSError, ValueError), before_each_write(fail):
            save(stopped)
        assert shown(stopped) in (old, new)
    for folder in [stopped, *pick.sample(killed, min(len(killed), 1))]:
        save(folder)
        assert shown(folder) == new
        assert not any(path.is_symlink() or path.is_dir() for path in folder.iterdir())


def test_a_file_system_without_links_gets_the_new_model_too(made, tmp_path, monkeypatch):
    save = a_save("save_pretrained", made, tmp_path, random.Random(0))
    linked, plain = (shutil.copytree(made / "shrunk", tmp_path / name) for name in "ab")
    save(linked)

    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    save(plain)
    assert shown(plain) == shown(linked)
