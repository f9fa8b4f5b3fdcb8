"""The method, on models in memory."""

import copy
import random
from unittest import mock

import hyperexpert
import pytest
import torch
import transformers as hf
from hyperexpert import _engine
from hyperexpert.calibration.data import default_tokens, default_written_tokens, gather
from hyperexpert.calibration.examples import Batch, plain_examples
from hyperexpert.calibration.windows import windows_of
from hyperexpert.calibration.writing import Writer
from hyperexpert.engine.kernels import EngineBlock, EngineKernels
from hyperexpert.folder import load_folder
from hyperexpert.models.running import running
from hyperexpert.models.weights import read_block
from hyperexpert.pipeline.workspace import Workspace
from hyperexpert.runtime.block import Block
from hyperexpert.runtime.layers import replacements
from hyperexpert.shrinking.options import Options
from hyperexpert.shrinking.survey import pack, survey
from tiny import CONFIGS, LAYERS, MIXTRAL, VOCABULARY, WIDTH, halved, tiny_model
from torch.testing import assert_close

QUICK = {"tokens": 512, "passes": 1, "quiet": True}
KERNELS = ["multiply", "attention", "attention_gradients"]


@torch.no_grad()
def kl_between(teacher, student, batches):
    def by_token(ids):
        wanted, given = (model(ids).logits.log_softmax(-1) for model in (teacher, student))
        return (wanted.exp() * (wanted - given)).sum(-1).flatten()

    return float(torch.cat([by_token(ids) for ids in batches]).mean())


def kept(model, teacher):
    """The share of the parameters in neurons. Norms, routers and output biases do not count."""
    fixed = sum(
        t.numel()
        for index in range(LAYERS)
        for name, t in read_block(teacher, index).state_dict().items()
        if not name.startswith(("base.", "experts.")) or name.endswith("down.bias")
    )
    return (total(model, "student") - fixed) / (total(model, "teacher") - fixed)


def total(model, whose, count="parameters"):
    return sum(layer[whose][count] for layer in model.shrink_record["layers"])


@pytest.mark.parametrize("name", CONFIGS)
def test_the_engine_computes_each_familys_block(name):
    torch.manual_seed(1)
    teacher, x = read_block(tiny_model(name), LAYERS - 1), torch.randn(40, WIDTH)
    shapes = {"enc.weight": (5, WIDTH), "enc.bias": (5,), "g_u.weight": (2 * WIDTH, 5)}
    generator = {key: torch.randn(shape) / 4 for key, shape in shapes.items()}
    generator["g_v.weight"] = torch.randn(WIDTH * 2, 5) / 4
    state = {k: t for k, t in halved(teacher).state_dict().items() if "experts.1." not in k}
    for block in (teacher, Block(teacher.form, state | generator)):
        assert_close(EngineBlock(block)(x), block(x).detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_family_shrinks_reloads_and_generates(name, tokenizer, ids, tmp_path):
    model = hyperexpert.shrink(tiny_model(name), tokenizer, 0.6, **QUICK)
    assert 0.55 < kept(model, tiny_model(name)) <= 0.6
    for layer in model.shrink_record["layers"]:
        assert layer["student"]["per_token"] <= layer["teacher"]["per_token"]
    model.save_pretrained(tmp_path)
    loaded = load_folder(tmp_path)
    assert_close(loaded(ids).logits, model(ids).logits)
    assert loaded.generate(ids, max_new_tokens=3, do_sample=False).shape == (2, 12)

    whole = hyperexpert.shrink(tiny_model(name), tokenizer, 0.9999, tokens=256, quiet=True)
    assert torch.equal(whole(ids).logits, tiny_model(name)(ids).logits)
    assert whole.shrink_record["held_out"]["kl"] < 1e-6


def test_the_engines_kernels_give_pytorchs_logits_and_gradients(model):
    ids = torch.randint(3, 40, (3, 12), generator=torch.Generator().manual_seed(2))

    def run():
        with torch.no_grad():
            logits = model(ids).logits
        loss = model(ids, labels=ids).loss
        return logits, torch.autograd.grad(loss, [*model.parameters()], allow_unused=True)

    expected = run()
    spies = {name: mock.Mock(wraps=getattr(_engine, name)) for name in KERNELS}
    with mock.patch.multiple(_engine, **spies), EngineKernels():
        assert_close(run(), expected, rtol=1e-3, atol=1e-4)
    # gpt-oss's attention has sinks, so it is never PyTorch's fused one.
    wanted = ["multiply"] if model.config.model_type == "gpt_oss" else KERNELS
    assert [name for name, spy in spies.items() if spy.called] == wanted


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_training_helps_and_the_record_tells_the_truth(name, tokenizer):
    teacher = tiny_model(name)
    text = "".join(random.Random(0).choices(VOCABULARY[4:], k=5000))
    options = {"documents": text, "own_share": 0, "tokens": 4096, "quiet": True}
    refitted, trained = (
        hyperexpert.shrink(copy.deepcopy(teacher), tokenizer, 0.5, passes=passes, **options)
        for passes in (0, 8)
    )
    fresh = torch.randint(4, 40, (32, 16), generator=torch.Generator().manual_seed(5))
    fresh[:, 0] = 2
    assert kl_between(teacher, trained, [fresh]) < 0.9 * kl_between(teacher, refitted, [fresh])
    held_out = gather(Writer(teacher, tokenizer, 0, Workspace()), [text], 4096, 0).held_out
    recorded = trained.shrink_record["held_out"]["kl"]
    assert recorded == pytest.approx(
        kl_between(teacher, trained, [b.ids for b in held_out]), rel=1e-3
    )


def test_only_the_chosen_layers_change_and_the_model_keeps_its_state(tokenizer):
    model = tiny_model("llama").bfloat16().train()
    before = copy.deepcopy(model.state_dict())
    hyperexpert.shrink(model, tokenizer, 0.5, layers=[1], **QUICK)
    assert list(replacements(model)) == [1]
    assert model.training
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
    assert all(p.requires_grad for p in model.parameters())
    after = model.state_dict()
    assert all(torch.equal(after[key], t) for key, t in before.items() if "layers.1." not in key)
    with pytest.raises(ValueError, match="shrunk already"):
        hyperexpert.shrink(model, tokenizer, 0.5)


def test_a_coarser_compute_dtype_does_not_round_what_stays(tokenizer):
    model, teacher = tiny_model("llama"), tiny_model("llama").state_dict()
    hyperexpert.shrink(model, tokenizer, 0.5, layers=[1], compute_dtype=torch.bfloat16, **QUICK)
    after = model.state_dict()
    assert all(torch.equal(after[key], t) for key, t in teacher.items() if "1." not in key)


def test_a_text_shorter_than_a_window_is_used(tokenizer):
    windows = windows_of(["abc"], tokenizer, tiny_model("llama").config)
    assert [group.tolist() for group in windows] == [[[2, 4, 5, 6]]]


def test_a_generator_that_is_asked_for_is_trained(tokenizer):
    model = hyperexpert.shrink(tiny_model("llama"), tokenizer, 0.6, generator=0.2, quiet=True)
    blocks = replacements(model).values()
    assert all(block.g_v.weight.abs().max() > 0 for block in blocks)
    assert kept(model, tiny_model("llama")) <= 0.6


def test_max_kl_is_met_as_measured(tokenizer):
    """A limit between the extremes gets a size between them, which uses most of the limit."""
    limits, shares = [1e-9, 0.005, 0.02, 1e3], []
    for limit in limits:
        model = hyperexpert.shrink(tiny_model("llama"), tokenizer, max_kl=limit, **QUICK)
        shares.append(total(model, "student") / total(model, "teacher"))
        least = limit / 2 if limit in limits[1:-1] else 0
        assert least <= model.shrink_record["held_out"]["kl"] <= limit
    assert 1 == shares[0] > shares[1] > shares[2] > shares[3] and shares[3] < 0.2


@pytest.mark.parametrize("name", ["llama", "gpt2", "granitemoe", "deepseek-v3", "gemma4"])
def test_a_portable_model_is_a_stock_one(name, tokenizer, ids, tmp_path):
    model = hyperexpert.shrink(tiny_model(name), tokenizer, 0.6, portable=True, **QUICK)
    model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.py"))
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=False)
    assert loaded.num_parameters() < tiny_model(name).num_parameters()
    assert_close(loaded(ids).logits, model(ids).logits)


def test_distill_learns_from_tensors_in_memory():
    torch.manual_seed(0)
    x = torch.randn(40, 50, WIDTH)
    y = x + torch.nn.functional.gelu(x @ torch.randn(WIDTH, 8) / 4) @ torch.randn(8, WIDTH)
    expert = hyperexpert.distill(x, y.numpy(), steps=300, batch=128)
    assert expert.errors["pooled"] < 0.05
    assert (expert(x) - y).square().sum() < 0.05 * (y - x).square().sum()
    with pytest.raises(ValueError, match="one shape"):
        hyperexpert.distill(x, y[1:])


@pytest.mark.parametrize(
    ("width", "with_text", "all_written"),
    [(16, 4096, 4096), (512, 65_536, 65_536), (1536, 131_072, 65_536), (3072, 131_072, 131_072)],
)
def test_the_widest_mlp_sets_the_default_tokens(width, with_text, all_written):
    config = CONFIGS["llama"]()
    config.intermediate_size = width
    model = hf.AutoModelForCausalLM.from_config(config)
    assert default_tokens(model) == with_text
    assert default_written_tokens(model, [0]) == all_written


@pytest.mark.parametrize(
    ("experts", "layers", "tokens"),
    [(8, [1, 2], 32_768), (8, [1, 2, 3], 65_536), (32, [1], 65_536)],
)
def test_a_few_moe_layers_get_less_text_if_each_expert_sees_enough(experts, layers, tokens):
    sizes = {"num_hidden_layers": 8, "intermediate_size": 512, "num_local_experts": experts}
    model = hf.AutoModelForCausalLM.from_config(hf.MixtralConfig(**MIXTRAL | sizes))
    assert default_written_tokens(model, layers) == tokens


def test_a_layers_survey_does_not_depend_on_which_others_are_chosen(ids):
    model, sample = tiny_model("granitemoe"), [Batch(plain_examples(ids.repeat(4, 2)))] * 2
    with running(model):
        alone, among = (survey(model, sample, own, 0, Workspace()) for own in ([0], range(LAYERS)))
    assert_close(pack(alone), pack({0: among[0]}), rtol=0, atol=0)


def test_the_default_passes_fall_with_the_text_but_not_for_experts(tokenizer):
    dense = [Options(0.5).passes_over(n, routed=False) for n in (4096, 40_000, 131_072)]
    assert dense == [2, 1.5, 1]
    assert Options(0.5).passes_over(131_072, routed=True) == 2
    assert Options(0.5, passes=0).passes_over(4096, routed=False) == 0
    model = hyperexpert.shrink(tiny_model("llama"), tokenizer, 0.5, tokens=512, quiet=True)
    assert model.shrink_record["options"]["passes"] == 2
