"""A model for one job: shrink, heal and evaluate with --prompts."""

import json
import random
from unittest import mock

import pytest
import torch
from commands import Killed, contents, evaluate, page_text, shrink, teacher_in, weights
from hyperexpert.calibration.examples import Example
from hyperexpert.calibration.writing import Writer
from hyperexpert.cli.main import main
from hyperexpert.engine.fitting import Engine
from hyperexpert.folder import load_folder
from hyperexpert.healing import stages
from hyperexpert.healing.options import job_rate
from hyperexpert.output.record import read_record
from hyperexpert.pipeline.workspace import Workspace
from hyperexpert.prompts.answering import JobData
from hyperexpert.prompts.variation import Variation
from tiny import LAYERS, VOCABULARY, encode, tiny_model
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

BEGINNING = "say what comes "
JOB = ("--answer-tokens", 3, "--portable", "--heal", 4096)


def prompts_in(path, count=60, seed=0, beginning=BEGINNING):
    pick = random.Random(seed)
    prompts = [
        beginning + "".join(pick.choices("abcdefgh", k=pick.randint(4, 7))) for _ in range(count)
    ]
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return prompts


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return teacher_in(tmp_path_factory.mktemp("teacher"))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    prompts_in(path := tmp_path_factory.mktemp("prompts") / "job.jsonl")
    return path


@pytest.fixture(scope="module")
def model(teacher, file, tmp_path_factory):
    shrink(teacher, out := tmp_path_factory.mktemp("job"), "--prompts", file, *JOB)
    return out


def test_it_beats_a_general_model_on_new_prompts_of_its_job(teacher, model, tmp_path, capsys):
    prompts_in(new := tmp_path / "new.jsonl", seed=1)
    shrink(teacher, tmp_path / "general", "--portable", "--heal", 4096)
    flags = "--prompts", new, "--answer-tokens", 3
    own, general = (evaluate(capsys, f, teacher, *flags) for f in (model, tmp_path / "general"))
    assert own["kl"] < 0.5 * general["kl"]
    assert own["same_answers"] > general["same_answers"]


def test_the_share_of_same_answers_is_that_of_generating_them(teacher, model, tmp_path, capsys):
    prompts = set(prompts_in(new := tmp_path / "new.jsonl", 30, seed=2))
    found, models = (
        evaluate(capsys, model, teacher, "--prompts", new),
        [*map(load_folder, (model, teacher))],
    )

    def same(prompt):
        ids = torch.cat([torch.tensor([2]), encode(prompt)])[None]
        return torch.equal(*(m.generate(ids, max_new_tokens=3, do_sample=False) for m in models))

    assert (found["prompts"], found["tokens"]) == (len(prompts), 3 * len(prompts))
    assert 0 < found["same_answers"] == sum(map(same, prompts)) / len(prompts) < 1


def test_prompts_that_it_was_fitted_on_are_never_measured(teacher, model, file, tmp_path, capsys):
    record = read_record(model)
    (tmp_path / "mixed.jsonl").write_text("".join(file.read_text().splitlines(True)[::-1] * 2))
    found = evaluate(
        capsys,
        model,
        teacher,
        "--prompts",
        tmp_path / "mixed.jsonl",
        "--baselines",
        "--report",
        tmp_path / "page.html",
    )
    assert found["prompts"] == record.damage.job_prompts == 6
    assert found["same_answers"] == record.damage.same_answers
    assert [found["kl"]] == pytest.approx([*record.damage.kl_by_kind.values()], rel=1e-3)
    assert all(row["same_answers"] is not None for row in found["baselines"])


def test_the_card_says_what_it_is_for_and_no_file_quotes_a_record(model, file):
    card = (model / "README.md").read_text()
    for text in (card, page_text(model)):
        assert "for one job, and for nothing else" in text
        assert "the teacher's very answer to" in text
    assert "--prompts job.jsonl" in card
    records = [
        json.loads(line)["prompt"].replace(" ", "") for line in file.read_text().splitlines()
    ]
    written = b"".join(contents(model).values()).replace(b" ", b"")
    assert not any(record.encode() in written for record in records)


def test_the_shared_beginning_takes_none_of_the_tokens(teacher, model, tmp_path):
    prompts_in(short := tmp_path / "short.jsonl", beginning="a")
    shrink(teacher, tmp_path / "out", "--prompts", short, "--answer-tokens", 3, "--heal", 0)
    for folder in (model, tmp_path / "out"):
        assert read_record(folder).tokens == pytest.approx(1024, rel=0.05)
    assert not read_record(tmp_path / "out").healing


def test_healing_goes_on_with_the_jobs_prompts_and_refuses_other_text(
    teacher, model, file, tmp_path
):
    command = ["heal", str(model), "--teacher", teacher, "--out", str(tmp_path), "--tokens", "1024"]
    with pytest.raises(ValueError, match="is for one job"):
        main(command)
    main([*command, "--prompts", str(file)])
    first, second = (record := read_record(tmp_path)).healing
    assert second.after <= second.before == pytest.approx(first.after)
    assert record.job == read_record(model).job
    assert first.options.lr == second.options.lr == job_rate(1024)


def test_a_short_healing_of_a_job_has_a_lower_rate():
    rates = [job_rate(tokens) for tokens in (1024, 16_384, 65_536, 131_072, 10**7)]
    assert rates == pytest.approx([0.000625, 0.000625, 0.0025, 0.005, 0.005])


def test_a_killed_run_resumes_to_the_same_bits(teacher, model, file, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(stages, "save_piece", mock.Mock(side_effect=Killed))
        shrink(teacher, tmp_path, "--prompts", file, *JOB)
    shrink(teacher, tmp_path, "--prompts", file, *JOB)
    assert weights(tmp_path) == weights(model)
    with pytest.raises(ValueError, match="prompts was"):
        shrink(teacher, tmp_path, "--prompts", file, *JOB, "--stop", "a")


@pytest.mark.parametrize("name", ["gemma4-per-layer-input", "gpt2", "granitemoe", "qwen3_5"])
def test_other_layouts_with_general_text_mixed_in(name, file, text, tmp_path, monkeypatch):
    monkeypatch.setattr(JobData, "varied_held_out", lambda job: job.held_out)
    mixed = "--text", text, "--own-share", 0.3, "--answer-tokens", 3, "--heal", 512
    shrink(teacher_in(tmp_path / "teacher", name), tmp_path / "out", "--prompts", file, *mixed)
    record = read_record(tmp_path / "out")
    assert record.healing[0].before == pytest.approx(record.held_out.kl, rel=1e-3)


@pytest.mark.parametrize("for_job", [False, True])
def test_only_a_job_asks_for_its_experts_to_be_refitted(teacher, file, tmp_path, for_job):
    with mock.patch.object(Engine, "layer", autospec=True, side_effect=Engine.layer) as layer:
        job = ("--prompts", file, "--answer-tokens", 3, "--heal", 0) if for_job else ()
        shrink(teacher, tmp_path, "--passes", 0, "--portable", "--no-cache", *job)
    wanted = {"narrow_expert_ridge": 0.3} if for_job else {}
    surveyed_and_fitted = [call.kwargs for call in layer.call_args_list]
    assert surveyed_and_fitted == [wanted] * 2 * LAYERS


def test_healing_is_judged_on_held_out_prompts_with_other_words(
    teacher, file, tmp_path, monkeypatch
):
    judged, healing = [], stages.healing
    monkeypatch.setattr(stages, "healing", lambda *a: judged.extend(a[2]) or healing(*a))
    shrink(teacher, tmp_path, "--prompts", file, *JOB)
    given = {json.loads(line)["prompt"] for line in file.read_text().splitlines()}
    prompts = {"".join(VOCABULARY[i] for i in own.ids[1 : own.answer]) for own in judged}
    assert len(prompts) == read_record(tmp_path).damage.job_prompts and prompts - given


def test_variation_swaps_a_copied_word_in_the_answer_too(tokenizer):
    def example(word):
        return Example([2, *encode(f"xy{word}x{word}y").tolist()], answer=5, shared=2)

    examples = [*map(example, "abcdefgh")]
    variation = Variation(Writer(tiny_model("llama"), tokenizer, 0, Workspace()), examples)
    varied = variation.varied(examples * 10, random.Random(0))
    assert all(own.ids[3] == own.ids[5] for own in varied)
    assert {(*own.ids[:3], own.ids[4], own.ids[6]) for own in varied} == {
        (2, *encode("xyxy").tolist())
    }
    assert len({own.ids[3] for own in varied}) > len(examples)


def test_variation_spells_a_copied_word_anew_and_spares_the_answers_own_words():
    names = ["Anna", "Boris", "Chloe", "Dana", "Emil", "Farid"]
    letters = Tokenizer(
        models.BPE({c: i for i, c in enumerate(sorted({*"".join(names), *' "ms'}))}, [])
    )
    letters.decoder = decoders.Fuse()
    letters.add_tokens([f" {word}" for word in (*names, "name", "same")])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters)

    def example(prompt, name):
        ids = [tokenizer.encode(text) for text in (prompt, f'"name"{name}"')]
        return Example(ids[0] + ids[1], answer=len(ids[0]))

    examples = [example(f" {name}", name) for name in names[:3]] + [example(" name Dana", "Dana")]
    variation = Variation(Writer(tiny_model("llama"), tokenizer, 0, Workspace()), examples)
    seen = set()
    for own in variation.varied(examples * 30, random.Random(0)):
        seen.add(name := tokenizer.decode(own.ids[own.answer - 1]).strip())
        assert tokenizer.decode(own.ids[own.answer :]) == f'"name"{name}"'
    assert seen == set(names)
