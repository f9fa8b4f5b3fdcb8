"""A job's folder tells nothing of its prompts, and yet those stay known, on any day."""

import hashlib
import json
import shutil
from datetime import datetime
from unittest import mock

import pytest
from commands import TEMPLATE, Killed, contents, evaluate, shrink, teacher_in, weights
from hyperexpert.cli.main import main
from hyperexpert.output.record import read_record

WORDS = [a + b + c for a in "abcd" for b in "efgh" for c in "ijkl"]
SYSTEM = "my secret "
JOB = ("--answer-tokens", 2, "--tokens", 256, "--passes", 0, "--heal", 0, "--prompts")
DATED = "{{ strftime_now('%d') }}" + TEMPLATE


def lines_in(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return teacher_in(tmp_path_factory.mktemp("teacher"))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return lines_in(tmp_path_factory.mktemp("job") / "a.jsonl", (SYSTEM + word for word in WORDS))


@pytest.fixture(scope="module")
def model(teacher, file, tmp_path_factory):
    shrink(teacher, out := tmp_path_factory.mktemp("model"), *JOB, file)
    return out


def told(folder):
    """Whether it quotes the beginning, and how many prompts it has a hash of."""
    written = b"".join(contents(folder).values()).replace(b" ", b"")
    marks = (hashlib.sha256((SYSTEM + word).encode()).hexdigest()[8:16] for word in WORDS)
    return b"mysecret" in written, sum(mark.encode() in written for mark in marks)


def test_the_folder_has_the_beginning_and_hashes_only_if_asked(teacher, file, model, tmp_path):
    assert told(model) == (False, 0)
    shrink(teacher, tmp_path, *JOB, file, "--record-prompts")
    assert told(tmp_path) == (True, 58)


def test_on_another_machine_no_fitted_prompt_is_measured(
    teacher, file, model, tmp_path, monkeypatch, capsys
):
    here = evaluate(capsys, model, teacher, "--prompts", file)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    there = evaluate(capsys, model, teacher, "--prompts", file)
    assert (there["prompts"], there["kl"]) == (here["prompts"], here["kl"]) and here["prompts"] == 6


def test_healing_a_folder_that_has_the_hashes_drops_and_obeys_them(teacher, file, tmp_path, capsys):
    shrink(teacher, tmp_path / "old", *JOB, file, "--record-prompts")
    record = json.loads((tmp_path / "old/shrink.json").read_text())
    del record["job"]["seen_file"], record["job"]["unseen_below"]  # As release 0.2 wrote it.
    (tmp_path / "old/shrink.json").write_text(json.dumps(record))
    others = lines_in(tmp_path / "b.jsonl", (word * 2 for word in WORDS))
    flags = ["--teacher", teacher, "--prompts", others, "--tokens", 256, "--out", tmp_path / "new"]
    main([*map(str, ["heal", tmp_path / "old", *flags])])
    assert told(tmp_path / "new") == (False, 0)
    assert evaluate(capsys, tmp_path / "new", teacher, "--prompts", file, others)["prompts"] == 12


def on_day(monkeypatch, day):
    clock = mock.Mock(wraps=datetime, now=lambda: datetime(2030, 1, day))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    monkeypatch.setattr("hyperexpert.cli.inputs.datetime", clock, raising=False)


@pytest.fixture
def dated(teacher, tmp_path):
    """A teacher whose template prints the day, and chats for it."""
    (shutil.copytree(teacher, tmp_path / "dated") / "chat_template.jinja").write_text(DATED)
    chats = ({"messages": [{"role": "user", "content": word}]} for word in WORDS)
    return str(tmp_path / "dated"), lines_in(tmp_path / "chats.jsonl", chats)


def test_a_prompt_is_known_on_another_day_and_in_another_template(
    dated, tmp_path, monkeypatch, capsys
):
    teacher, chats = dated
    on_day(monkeypatch, 1)
    shrink(teacher, out := tmp_path / "out", *JOB, chats)
    on_day(monkeypatch, 2)
    held_out = read_record(out).damage.job_prompts
    assert evaluate(capsys, out, teacher, "--prompts", chats)["prompts"] == held_out == 6
    (tmp_path / "dated/chat_template.jinja").write_text("a" + DATED)
    assert evaluate(capsys, out, teacher, "--prompts", chats)["prompts"] == held_out


def test_a_run_keeps_its_first_date(dated, tmp_path, monkeypatch, capsys):
    teacher, chats = dated
    flags = [*JOB, chats, "--text", chats, "--own-share", 0.3, "--no-cache"]
    on_day(monkeypatch, 1)
    shrink(teacher, tmp_path / "whole", *flags)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("hyperexpert.shrinking.method.survey", mock.Mock(side_effect=Killed))
        shrink(teacher, tmp_path / "out", *flags)
    on_day(monkeypatch, 2)
    for _ in range(2):
        shrink(teacher, tmp_path / "out", *flags)
    assert "finished earlier" in capsys.readouterr().err
    shrink(teacher, tmp_path / "later", *flags)
    assert weights(tmp_path / "out") == weights(tmp_path / "whole") != weights(tmp_path / "later")
