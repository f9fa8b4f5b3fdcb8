"""hyperexpert plan, the user's cache, and what the commands say of the cost and the damage."""

import json
import shlex

import pytest
from commands import QUICK, evaluate, page_text, shrink, teacher_in, weights
from hyperexpert.calibration.sampling import Continuations
from hyperexpert.cli.main import main
from hyperexpert.evaluation.damage import repeats
from hyperexpert.output.record import read_record
from hyperexpert.pipeline.user_cache import cache_folder


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return teacher_in(tmp_path_factory.mktemp("teacher"))


def plan(capsys, teacher, *flags):
    capsys.readouterr()
    main(["plan", teacher, "--tokens", "1024", *flags])
    return capsys.readouterr().out


def test_a_plan_foretells_the_run_which_then_reuses_its_work(teacher, tmp_path, capsys):
    """The trials take all of so little text. The next test has more."""
    found = json.loads(plan(capsys, teacher, "--json", "--tokens", "2048"))
    sizes = {size["keep"]: size for size in found["sizes"]}
    assert list(sizes) == [0.9, 0.75, 0.5, 0.33, 0.25]
    assert [s["kl"] for s in sizes.values()] == sorted(s["kl"] for s in sizes.values())
    assert [row["name"] for row in found["quantized"]][1:] == [
        f"teacher at {n} bits" for n in (8, 4)
    ]
    shrink(teacher, tmp_path, "--tokens", 2048)
    said, record = capsys.readouterr().err, read_record(tmp_path)
    assert "survey: taken from the cache" in said and "writing text (plain" not in said
    assert said.startswith(f"making a model of {sizes[0.5]['parameters']:,} parameters")
    assert sizes[0.5]["parameters"] == pytest.approx(record.parameters, rel=0.01)
    assert sizes[0.5]["megabytes"] == pytest.approx(record.bytes / 1e6, rel=0.01)
    assert sizes[0.5]["kl"] == pytest.approx(record.held_out.kl, rel=0.25)


def test_a_plan_extrapolates_from_a_part_of_the_text(teacher, tmp_path, monkeypatch, capsys):
    """It cannot come within 25 % here: the gain that it assumes is that of real models, and this
    random one gains more from more text."""

    def forecast():
        return json.loads(plan(capsys, teacher, "--json", "--tokens", "8192"))["sizes"][2]["kl"]

    shrink(teacher, tmp_path, "--tokens", 8192)
    extrapolated = forecast()
    monkeypatch.setattr("hyperexpert.shrinking.forecast.GAIN_FROM_TOKENS", 0)
    assert read_record(tmp_path).held_out.kl < extrapolated < 0.95 * forecast()


def test_the_table_ends_in_advice_and_some_layers_have_no_portable_twin(teacher, capsys):
    table = plan(capsys, teacher, "--layers", "1").splitlines()
    assert table[1].startswith("--keep 0.9") and table[-1].startswith("Quantize")
    sizes = json.loads(plan(capsys, teacher, "--layers", "1", "--json"))["sizes"]
    assert {size["portable_kl"] for size in sizes} == {None}


def test_the_cache_changes_no_bit_and_serves_other_sizes(teacher, tmp_path, monkeypatch):
    shrink(teacher, tmp_path / "uncached", "--no-cache")
    assert not cache_folder().exists()
    shrink(teacher, tmp_path / "other size", "--keep", 0.7, "--portable")
    monkeypatch.setattr("hyperexpert.shrinking.method.survey", lambda *_: pytest.fail("surveyed"))
    write, styles = Continuations.write, []
    monkeypatch.setattr(
        Continuations, "write", lambda s, *a: styles.append(s.style) or write(s, *a)
    )
    shrink(teacher, tmp_path / "cached")
    assert weights(tmp_path / "cached") == weights(tmp_path / "uncached")
    assert len(styles) == 1  # The student's own answers.


@pytest.mark.parametrize(
    "change", ["seed", "text", "layers", "weights", "damage", "a bit", "no folder"]
)
def test_what_the_cache_cannot_give_is_made_again(change, teacher, text, tmp_path, monkeypatch):
    shrink(teacher, tmp_path / "first")
    flags = {"seed": ["--seed", 1], "text": ["--text", text], "layers": ["--layers", 1]}.get(
        change, []
    )
    if change == "weights":  # The signs, and so the fingerprint, stay.
        teacher = teacher_in(tmp_path / "teacher", scale=1.1)
    for path in cache_folder().iterdir() if change == "damage" else ():
        path.write_bytes(path.read_bytes()[:-9])
    for path in cache_folder().iterdir() if change == "a bit" else ():
        stored = bytearray(path.read_bytes())
        stored[8 + int.from_bytes(stored[:8], "little") + 16] ^= 1
        path.write_bytes(stored)
    if change == "no folder":
        monkeypatch.setenv("XDG_CACHE_HOME", str(text))
    shrink(teacher, tmp_path / "second", *flags)
    shrink(teacher, tmp_path / "uncached", *flags, "--no-cache")
    assert weights(tmp_path / "second") == weights(tmp_path / "uncached")


def test_another_version_does_not_use_the_cache(teacher, tmp_path, monkeypatch, capsys):
    shrink(teacher, tmp_path / "first", *QUICK)
    monkeypatch.setattr("hyperexpert.cli.inputs.own_version", lambda: "another", raising=False)
    shrink(teacher, tmp_path / "second", *QUICK)
    assert "taken from the cache" not in capsys.readouterr().err


def test_card_report_and_evaluate_show_the_same_damage(teacher, tmp_path, capsys):
    shrink(teacher, tmp_path / "out", "--layers", "1-2", "--seed", 3)
    record, card = read_record(tmp_path / "out"), (tmp_path / "out/README.md").read_text()
    found = evaluate(capsys, tmp_path / "out", teacher, "--tokens", 256)["damage"]
    assert found["kl_by_kind"] == pytest.approx(record.damage.kl_by_kind)
    assert {"code", "chat", "news"} < found["kl_by_kind"].keys()
    for text in (card, page_text(tmp_path / "out")):
        assert f"code {found['kl_by_kind']['code']:.3f}" in text
        assert "word triples repeat" in text and " MB" in text
        assert all(" ".join(sample["model"].split()) in text for sample in found["samples"])
    (command,) = record.commands
    assert command in card
    flags = shlex.split(command)[3:-1]
    main(["shrink", teacher, *flags, str(tmp_path / "again")])
    assert weights(tmp_path / "again") == weights(tmp_path / "out")


def test_repeats_are_word_triples_that_the_same_answer_had_before():
    assert repeats(["a b c a b c a", "a b c", "a"]) == 2 / 6
