"""From a file of chats to talking with the tuned model: `tokenize`, `lora` and `chat`."""

import io
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from itertools import pairwise

import peft
import pytest
import torch
import transformers as hf
from commands import TEMPLATE, teacher_in
from decoder_runs import PROGRAMS, needs_programs, run
from hyperexpert.cli.main import main
from safetensors.torch import load_file
from tiny import ROOT, VOCABULARY
from tokenizers import decoders

WEIGHTS = "adapter_model.safetensors"
SHORT_TEMPLATE = TEMPLATE.replace("{{ m.role }}\n", "{{ m.role[0] }}").replace("assistant\n", "a")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    teacher_in(path)
    special = {"eos_token": "<eos>", "pad_token": "<pad>", "unk_token": "<unk>"}
    tokenizer = hf.AutoTokenizer.from_pretrained(path, **special)
    tokenizer.backend_tokenizer.decoder, tokenizer.chat_template = decoders.Fuse(), SHORT_TEMPLATE
    tokenizer.save_pretrained(path)
    hf.GenerationConfig(eos_token_id=1).save_pretrained(path)
    return path


def chat_of(*texts):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]}


def tokenize(model, tmp_path, records, *flags):
    """Each example's text, and that of its targets."""
    data, out = tmp_path / "chats.jsonl", tmp_path / "examples"
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    main(["tokenize", str(model), "--prompts", str(data), "--out", str(out), *flags])
    return spelled(out)


def spelled(path):
    file = {name: tensor.tolist() for name, tensor in load_file(path).items()}
    assert all(
        t in (-100, i) for t, i in zip(file["targets"], [*file["ids"][1:], -100], strict=True)
    )
    return [
        tuple(
            "".join(VOCABULARY[i] for i in file[name][a:b] if i >= 0) for name in ("ids", "targets")
        )
        for a, b in pairwise(file["bounds"])
    ]


def chat(monkeypatch, capsys, lines, *flags):
    monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
    capsys.readouterr()
    main(["chat", *map(str, flags)])
    return capsys.readouterr()


def test_every_answer_of_a_chat_is_a_target_and_nothing_else(folder, tmp_path, capsys):
    records = [
        chat_of("hi", "yo", "so", "no"),
        {"instruction": "go", "output": "ok"},
        chat_of("eh"),
    ]
    records += [
        {"prompt": "ab", "completion": "cd"},
        chat_of("x" * 40, "y"),
        chat_of("q", "z" * 40),
    ]
    assert tokenize(folder, tmp_path, records) == [
        ("<bos>uhi<eos><bos>ayo<eos><bos>uso<eos><bos>ano<eos>", "yo<eos>no<eos>"),
        ("<bos>ugo<eos><bos>aok<eos>", "ok<eos>"),
        ("<bos>abcd<eos>", "cd<eos>"),
        ("<bos>uq<eos><bos>a" + "z" * 26, "z" * 26),
    ]
    notes = capsys.readouterr().err
    assert all(note in notes for note in ("1 prompts", "out 1 examples", "cut 1 examples"))


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    template = SHORT_TEMPLATE.replace(
        "m.content", "m.content if loop.last else m.content.split()[-1]"
    )
    (model / "chat_template.jinja").write_text(template)
    assert tokenize(model, tmp_path, [chat_of("q", "hm b", "r", "hm c")]) == [
        ("<bos>uq<eos><bos>ahm b<eos>", "hm b<eos>"),
        ("<bos>uq<eos><bos>ab<eos><bos>ur<eos><bos>ahm c<eos>", "hm c<eos>"),
    ]


def test_text_is_cut_into_windows_and_no_other_file_is_replaced(folder, tmp_path):
    text, out = tmp_path / "text.txt", tmp_path / "examples"
    text.write_text("abcdefg")
    words = ["tokenize", str(folder), "--text", str(text), "--context", "4", "--out"]
    out.write_text("mine")
    with pytest.raises(ValueError, match="--overwrite"):
        main([*words, str(out)])
    with pytest.raises(ValueError, match="is an input"):
        main([*words, str(text), "--overwrite"])
    with pytest.raises(ValueError, match=r"no answer to train on.*--text"):
        main(["tokenize", str(folder), "--prompts", str(text), "--out", str(tmp_path / "other")])
    assert out.read_text() == "mine"
    main([*words, str(out), "--overwrite"])
    main([*words, str(out)])
    assert spelled(out) == [("<bos>abc", "abc"), ("<bos>def", "def"), ("<bos>g", "g")]


def test_chat_answers_as_transformers_does_and_remembers(folder, monkeypatch, capsys):
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, texts = hf.AutoTokenizer.from_pretrained(folder), []
    for question in ("hi", "so"):
        turns = chat_of(*texts, question)["messages"]
        ids = torch.tensor(
            [tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids]
        )
        new = model.generate(ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :]
        texts += [question, tokenizer.decode(new[new != 1], skip_special_tokens=True)]
    said = chat(monkeypatch, capsys, "\ufeffhi\r\n\nso", folder, "--answer-tokens", 5)
    assert said.out == f"{texts[1]}\n{texts[3]}\n"


def test_chat_samples_by_its_seed_and_stays_within_the_context(folder, monkeypatch, capsys):
    flags = [folder, "--temperature", 2, "--weights", "int8", "--answer-tokens", 8, "--seed"]
    first, again, other = (chat(monkeypatch, capsys, "hello\n" * 4, *flags, n) for n in (1, 1, 2))
    assert first.out == again.out != other.out
    assert "forgets" in first.err
    with pytest.raises(ValueError, match="context of 32"):
        chat(monkeypatch, capsys, "a" * 40, folder)


def test_chat_refuses_a_family_that_the_decoder_lacks(tmp_path):
    with pytest.raises(ValueError, match="gpt2"):
        main(["chat", teacher_in(tmp_path, "gpt2")])


@pytest.fixture
def training(folder, tmp_path):
    """The flags of a model that learns to say yes."""
    questions = [a + b for a in "abcde" for b in "fghijk"]
    tokenize(folder, tmp_path, [chat_of(question, "yes") for question in questions])
    return ["--model", folder, "--data", tmp_path / "examples", "--lr", 0.02, "--out"]


@needs_programs
def test_three_commands_lead_to_a_chat_at_a_terminal(
    folder, training, tmp_path, monkeypatch, capsys
):
    out = tmp_path / "adapter"
    printed = run("lora", *training, out, "--steps", 60)
    losses = [float(line.split()[-1]) for line in printed.splitlines() if "held-out" in line]
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 2
    peft.PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained(folder), out)
    assert chat(monkeypatch, capsys, "ag\n", folder).out != "yes\n"
    assert chat(monkeypatch, capsys, "ag\n", out).out == "yes\n"

    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "hyperexpert", "chat", folder, "--adapter", out]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment, cwd=ROOT
    ) as talk:
        os.close(theirs)

        def until_asked():
            screen = b""
            while not screen.endswith(b"> "):
                screen += os.read(ours, 1024)
            return screen

        until_asked()
        os.write(ours, b"ag\n")
        assert until_asked() == b"ag\r\nyes\r\n> "
        os.write(ours, b"\x04")
    os.close(ours)
    assert talk.returncode == 0


@needs_programs
def test_a_stopped_run_resumes_to_the_same_adapter(training, tmp_path):
    flags = ["--steps", 100, "--batch", 2, "--dropout", 0.1, "--dtype", "bf16", "--weights", "int8"]
    whole, out = tmp_path / "whole", tmp_path / "stopped"
    run("lora", *training, whole, *flags)
    command = [PROGRAMS / "lora", *map(str, [*training, out, *flags])]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as stopped:
        stopped.stdout.readline()
        stopped.send_signal(signal.SIGTERM)
        stopped.communicate()
    assert stopped.returncode == 1
    assert all(
        "lora_" in name or "proj" not in name for name in load_file(out / "checkpoint.safetensors")
    )
    run("lora", *training, out, *flags, "--resume", "--rank", 4, error=["--rank"])
    assert "resuming" in run("lora", *training, out, *flags, "--resume")
    assert (out / WEIGHTS).read_bytes() == (whole / WEIGHTS).read_bytes()
    run("lora", *training, out, *flags, error=["--overwrite"])
    run("lora", *training, training[1], "--overwrite", error=["holds a model"])


@needs_programs
def test_ranks_train_the_adapter_that_one_process_does(training, tmp_path, monkeypatch):
    if not (shutil.which("mpirun") and b"libmpi" in (PROGRAMS / "lora").read_bytes()):
        pytest.skip("lora was built without MPI")
    flags = [*training[:-1], "--steps", 3, "--batch", 5, "--out"]
    run("lora", *flags, tmp_path / "one")
    for name in ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"):
        monkeypatch.setenv(name, "1")
    launcher = ["mpirun", "--oversubscribe", "-n", 2, PROGRAMS / "lora"]
    subprocess.run([*map(str, [*launcher, *flags, tmp_path / "two"])], check=True)
    one, two = (load_file(tmp_path / name / WEIGHTS) for name in ("one", "two"))
    assert all((one[name] - two[name]).norm() < 1e-3 * one[name].norm() for name in one)
