"""Healing a model in memory: the KL, its gradient, and what is trained."""

import copy

import hyperexpert
import pytest
import torch
from hyperexpert.calibration.examples import Batch, Example, plain_examples
from hyperexpert.healing.divergence import Divergence
from hyperexpert.models.portable import make_portable
from hyperexpert.models.running import running
from hyperexpert.models.weights import read_block
from hyperexpert.runtime.families import decoder_layers
from hyperexpert.runtime.layers import replace_block
from tiny import LAYERS, changed, halved, tiny_model


def batches(count, seed):
    draws = torch.Generator().manual_seed(seed)
    return list(torch.randint(3, 40, (count, 4, 16), generator=draws))


def pair(name, dtype=torch.float32):
    teacher = tiny_model(name).to(dtype)
    student = copy.deepcopy(teacher)
    replace_block(student, 1, halved(read_block(student, 1)))
    return student, teacher


def plain_kl(student, teacher, ids):
    given, wanted = (m(ids).logits.log_softmax(-1) for m in (student, teacher))
    return (wanted.exp() * (wanted - given)).sum(-1).mean()


@pytest.mark.parametrize("name", ["gemma2", "gemma4-per-layer-input", "gpt2", "granitemoe"])
def test_chunks_give_the_kl_and_gradient_of_a_plain_pass(name, ids, monkeypatch):
    monkeypatch.setattr("hyperexpert.pipeline.stream.CHUNK_LOGITS", 200)
    student, teacher = pair(name)
    trained = list(decoder_layers(student.requires_grad_(False))[1:].parameters())
    for parameter in trained:
        parameter.requires_grad_()
    expected = plain_kl(student, teacher, ids) * ids.numel()
    gradients = torch.autograd.grad(expected, trained, allow_unused=True)
    kl, batch = Divergence(student, teacher), Batch(plain_examples(ids))
    kl.add_gradient(batch)
    assert kl.value(batch) == pytest.approx(expected.item(), 1e-4)
    torch.testing.assert_close([p.grad for p in trained], list(gradients), rtol=1e-3, atol=1e-4)


def test_stacked_experts_get_one_gradient_of_their_size_and_not_one_each(ids):
    student, teacher = tiny_model("granitemoe"), tiny_model("granitemoe")
    stack = decoder_layers(student)[1].block_sparse_moe.experts.down_proj
    stack.data *= 0.5
    (expected,) = torch.autograd.grad(plain_kl(student, teacher, ids) * ids.numel(), stack)
    with running(student), running(teacher), torch.profiler.profile() as profile:
        stack.requires_grad_()
        Divergence(student, teacher).add_gradient(Batch(plain_examples(ids)))
    torch.testing.assert_close(stack.grad, expected, rtol=1e-3, atol=1e-4)
    names = [event.name for event in profile.events()]
    assert names.count("UnbindBackward0") == 1 and "SelectBackward0" not in names


def test_only_the_answers_count_and_the_gradient_passes_through_the_prefix():
    (student, teacher), prefix = pair("llama"), [2, 11, 6, 20, 13]
    trained = list(decoder_layers(student.requires_grad_(False))[1].parameters())
    for parameter in trained:
        parameter.requires_grad_()
    examples = [Example([*prefix, 4, 5, 6, 7, 8], 8, 5), Example([*prefix, 9, 9, 7], 6, 5)]
    expected = 0
    for example in examples:
        logits = (m(torch.tensor([example.ids])).logits[0] for m in (student, teacher))
        given, wanted = (own[example.answer - 1 : -1].log_softmax(-1) for own in logits)
        expected += (wanted.exp() * (wanted - given)).sum()
    gradients = torch.autograd.grad(expected, trained)
    kl = Divergence(student, teacher)
    kl.add_gradient(Batch(examples))
    assert kl.value(Batch(examples)) == pytest.approx(expected.item(), 1e-4)
    torch.testing.assert_close([p.grad for p in trained], list(gradients), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "stored", "computed"),
    [
        ("llama", torch.bfloat16, None),
        ("gemma4", torch.float32, None),
        ("gpt2", torch.float32, torch.bfloat16),
    ],
)
def test_it_lowers_the_kl_and_touches_nothing_else(name, stored, computed):
    student, teacher = pair(name, stored)
    before, held_out = copy.deepcopy(student.state_dict()), batches(1, 1)
    options = {"lr": 0.05, "compute_dtype": computed, "quiet": True}
    result = hyperexpert.heal(student, teacher, batches(16, 0), held_out, **options)
    assert result.after < 0.9 * result.before
    own = (".base.", ".experts.", ".router.weight")
    in_layer = {key for key in before if key.split(".")[2:3] == ["1"]}
    expected = {key for key in in_layer if any(part in key for part in own)}
    assert changed(before, student.state_dict()) == expected
    assert not changed(tiny_model(name).to(stored).state_dict(), teacher.state_dict())
    if not computed:
        measured = plain_kl(student.float(), teacher.float(), held_out[0])
        assert result.after == pytest.approx(measured.item(), 1e-3)


@pytest.mark.parametrize("name", ["phi3", "gpt2", "gpt-oss"])
def test_a_portable_models_fused_and_stacked_weights_are_trained(name):
    teacher = tiny_model(name)
    student = copy.deepcopy(teacher)
    make_portable(student, {i: halved(read_block(student, i)) for i in range(LAYERS)})
    before, given = copy.deepcopy(student.state_dict()), (batches(8, 0), batches(1, 1))
    with pytest.raises(ValueError, match="no replaced blocks"):
        hyperexpert.heal(student, teacher, *given)
    hyperexpert.heal(student, teacher, *given, layers=[0, 2], quiet=True)
    expected = {key for key in before if ".0.mlp." in key or ".2.mlp." in key}
    assert changed(before, student.state_dict()) == expected


def test_the_teacher_reads_the_held_out_text_once():
    (student, teacher), reads = pair("llama"), []
    decoder_layers(teacher)[0].register_forward_hook(lambda *_: reads.append(1))
    hyperexpert.heal(student, teacher, batches(4, 0), batches(1, 1), reviews=4, quiet=True)
    assert len(reads) == 4 + 1
