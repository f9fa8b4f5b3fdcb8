import json
import os
import resource
import shutil
import stat
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hyperexpert.calibration.windows import tokenize
from hyperexpert.cli.flags import layer_list, positive
from hyperexpert.cli.main import main
from hyperexpert.distilling.capture import capture
from hyperexpert.files import folder_lock
from hyperexpert.models.fingerprint import fingerprint
from hyperexpert.runtime.families import decoder_layers
from safetensors import safe_open
from tiny import ROOT, OwnBlock, block_norm, encode, read_cache, save_teacher, tiny_model
from torch.testing import assert_close


def test_x_and_y_are_the_blocks_input_and_output(model, ids, tmp_path):
    capture(model, [ids], [0, 2], tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["layer_0", "layer_2"]
    seen = []
    for index in (0, 2):
        layer = decoder_layers(model)[index]
        block = OwnBlock(layer)
        with (
            block_norm(layer).register_forward_pre_hook(lambda _, x: seen.append(x[0])),
            layer.register_forward_hook(lambda _, __, output: seen.append(output)),
        ):
            model(ids)
        block_input, layer_output = seen[-2:]
        x, y, offsets = read_cache(tmp_path / f"layer_{index}")
        assert offsets == [[0, 9]]
        assert_close(x.view_as(block_input), block_input)
        assert_close(y.view_as(block_input), block_input + block(block_input))
        if not getattr(layer, "hidden_size_per_layer_input", 0):
            assert_close(y.view_as(layer_output) * getattr(layer, "layer_scalar", 1), layer_output)


def test_nothing_runs_after_the_last_wanted_layer(ids, tmp_path):
    model, calls = tiny_model("llama"), []
    for module in (model.model.layers[2], model.lm_head):
        module.register_forward_pre_hook(lambda module, _: calls.append(module))
    capture(model, [ids], [1], tmp_path)
    assert calls == []
    model(ids)
    assert len(calls) == 2


def test_shards_hold_the_first_nine_tenths_without_padding(teacher_flags, text, tmp_path, capsys):
    main(["capture", *teacher_flags, "--out", str(tmp_path / "cache"), "--batch", "20"])
    assert capsys.readouterr().out.startswith("disk: 0.38 MB needed")
    x, _, offsets = read_cache(tmp_path / "cache/layer_2")
    assert len(x) == 900
    assert offsets == [list(range(0, 640, 32)), list(range(0, 256, 32)), [0]]
    capture(tiny_model("gpt2"), [encode(text.read_text()[896:900])[None]], [2], tmp_path)
    assert_close(x[896:], read_cache(tmp_path / "layer_2")[0])


def test_every_sequence_starts_with_bos_if_the_tokenizer_adds_it(text, tmp_path):
    folder = save_teacher(tiny_model("llama"), tmp_path / "llama")
    main(
        [
            "capture",
            "--model",
            folder,
            "--text",
            str(text),
            "--out",
            str(tmp_path),
            "--tokens",
            "70",
        ]
    )
    x, _, offsets = read_cache(tmp_path / "layer_1")
    assert (len(x), offsets) == (70, [[0, 32], [0]])
    assert_close(x[[32, 64]], x[[0, 0]])


@pytest.mark.parametrize("layers", [["0", "2"], ["0,2"], ["2,", "0", "2"]])
def test_flags_choose_layers_storage_and_text(teacher_flags, tmp_path, layers):
    out = tmp_path / "cache"
    options = ["--dtype", "bf16", "--whole-text", "--layers", *layers]
    main(["capture", *teacher_flags, "--out", str(out), *options])
    assert sorted(path.name for path in out.iterdir()) == ["layer_0", "layer_2"]
    x, y, _ = read_cache(out / "layer_0")
    assert (len(x), x.dtype, y.dtype) == (1000, torch.bfloat16, torch.bfloat16)


def test_the_model_runs_as_it_is_stored_unless_a_dtype_is_named(text, tmp_path):
    model = save_teacher(tiny_model("gpt2").bfloat16(), tmp_path / "model")
    for name, options in {"bf16": [], "fp32": ["--compute-dtype", "fp32"]}.items():
        out = tmp_path / name
        main(["capture", "--model", model, "--text", str(text), "--out", str(out), *options])
        x, _, _ = read_cache(out / "layer_1")
        assert torch.equal(x, x.bfloat16().float()) == (name == "bf16")


def test_a_bom_and_crlf_change_nothing(teacher_flags, text, tmp_path):
    main(["capture", *teacher_flags, "--out", str(tmp_path / "clean")])
    text.write_text(text.read_text(), encoding="utf-8-sig", newline="\r\n")
    main(["capture", *teacher_flags, "--out", str(tmp_path / "windows")])
    assert_close(read_cache(tmp_path / "windows/layer_0"), read_cache(tmp_path / "clean/layer_0"))


def test_a_token_limit_holds_however_long_the_tokens_are():
    words = SimpleNamespace(encode=lambda text, **_: [len(word) for word in text.split()])
    assert tokenize(words, ("x" * 50 + " ") * 1000, 300) == [50] * 300


@pytest.mark.parametrize(
    ("options", "content", "message"),
    [
        (["--layers", "3"], b"some text", "no layer 3: its layers are 0 to 2"),
        (["--context", "33"], b"some text", "--context is 33, .* the model's 32"),
        (["--model", "./absent"], b"some text", "there is no model folder ./absent"),
        ([], b"", "there is no text in"),
        ([], "some text".encode("utf-16"), "is not UTF-8"),
        ([], "some text".encode("utf-16-le"), "line 1 has the byte 0x00. If it is UTF-16"),
    ],
)
def test_bad_input_writes_nothing(teacher_flags, text, tmp_path, options, content, message):
    text.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        main(["capture", *teacher_flags, "--out", str(tmp_path / "cache"), *options])
    assert not (tmp_path / "cache").exists()


def test_an_existing_cache_is_refused_and_kept(teacher_flags, tmp_path):
    out = tmp_path / "cache"
    main(["capture", *teacher_flags, "--out", str(out), "--layers", "1", "--tokens", "40"])
    with pytest.raises(ValueError, match="layer_1 already holds a cache"):
        main(["capture", *teacher_flags, "--out", str(out)])
    assert [path.name for path in out.iterdir()] == ["layer_1"]
    assert len(read_cache(out / "layer_1")[0]) == 40


def test_a_disk_without_room_is_refused(teacher_flags, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=300_000))
    with pytest.raises(OSError, match=r"needs 0\.41 MB and 0\.30 MB is free"):
        main(["capture", *teacher_flags, "--out", str(tmp_path / "new/cache")])
    assert not (tmp_path / "new").exists()


def test_activations_too_large_for_the_storage_are_refused(ids, tmp_path):
    model = tiny_model("gpt2")
    model.transformer.wte.weight.detach().mul_(1e6)
    with pytest.raises(ValueError, match=r"layer_0 .* not finite in torch\.float16"):
        capture(model, [ids], [0], tmp_path, torch.float16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--layers", "1,002"], "'002' in '1,002' has a leading zero"),
        (["--layers", "2-1"], "runs backwards"),
        (["--tokens", "1,024"], "'1,024' is not a whole number"),
        (["--tokens", "0x10"], "'0x10' is not a whole number"),
        (["--out", ""], "--out: the name is empty"),
    ],
)
def test_a_flag_that_could_be_misread_is_refused(capsys, options, message):
    with pytest.raises(SystemExit):
        main(["capture", "--model", "./absent", "--text", "absent", "--out", "absent", *options])
    assert message in capsys.readouterr().err


def test_numbers_are_decimal():
    assert positive("010") == 10
    assert layer_list("010") == [10]
    assert layer_list("0,10-12") == [0, 10, 11, 12]


def test_shards_name_their_teacher_and_layer(ids, tmp_path):
    model = tiny_model("llama")
    capture(model, [ids], [2], tmp_path)
    with safe_open(tmp_path / "layer_2/shard_00000.safetensors", "pt") as shard:
        assert shard.metadata() == {"format": "pt", "layer": "2", "teacher": fingerprint(model)}


def test_a_wrong_family_stops_the_capture(text, tmp_path):
    (tmp_path / "family.json").write_text(json.dumps({"granite": {"multiplier": 1}}))
    flags = [
        "--model",
        save_teacher(tiny_model("granite"), tmp_path / "model"),
        "--text",
        str(text),
    ]
    with pytest.raises(ValueError, match="'granite' does not describe layer 0"):
        main(
            [
                "capture",
                *flags,
                "--out",
                str(tmp_path / "out"),
                "--family",
                f"{tmp_path}/family.json",
            ]
        )
    assert not list(tmp_path.glob("out/*"))


def test_a_cache_under_a_padded_name_is_not_doubled(ids, tmp_path):
    capture(tiny_model("gpt2"), [ids], [1], tmp_path)
    (tmp_path / "layer_1").rename(tmp_path / "layer_01")
    with pytest.raises(ValueError, match="layer_01 already holds a cache"):
        capture(tiny_model("gpt2"), [ids], [1], tmp_path)


def test_a_second_writer_is_refused_until_the_first_ends(ids, tmp_path):
    with folder_lock(tmp_path), pytest.raises(OSError, match="another run is writing to"):
        capture(tiny_model("gpt2"), [ids], [0], tmp_path)
    assert not list(tmp_path.iterdir())
    capture(tiny_model("gpt2"), [ids], [0], tmp_path)


def test_shards_are_synced_and_follow_the_umask(ids, tmp_path, monkeypatch):
    shard, synced = tmp_path / "layer_0/shard_00000.safetensors", []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, shard.exists()))
    )
    old = os.umask(0o027)
    try:
        capture(tiny_model("gpt2"), [ids], [0], tmp_path)
    finally:
        os.umask(old)
    assert stat.S_IMODE(shard.stat().st_mode) == 0o640
    assert synced == [(shard.stat().st_ino, False), (shard.parent.stat().st_ino, True)]


def test_a_file_size_limit_is_an_error_that_leaves_nothing(ids, tmp_path):
    model, limits = tiny_model("gpt2"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*shard_00000.*File too large"):
            capture(model, [ids], [0], tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.glob("layer_0/*"))


def test_what_a_killed_run_left_blocks_nothing(ids, tmp_path):
    (tmp_path / "layer_0").mkdir()
    (tmp_path / "layer_0/shard_00000.safetensors.partial").write_bytes(b"half")
    capture(tiny_model("gpt2"), [ids], [0], tmp_path)
    assert len(read_cache(tmp_path / "layer_0")[0]) == ids.numel()


def test_the_program_reports_an_error_without_a_traceback(teacher_flags, text, tmp_path):
    text.unlink()
    program = [sys.executable, "-m", "hyperexpert", "capture"]
    command = [*program, *teacher_flags, "--out", tmp_path]
    done = subprocess.run(command, cwd=ROOT / "python", capture_output=True)
    assert done.returncode == 1
    assert b"error: " in done.stderr and b"a text.txt" in done.stderr
    assert b"Traceback" not in done.stderr
