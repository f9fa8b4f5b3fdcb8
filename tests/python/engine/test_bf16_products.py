"""Where the CPU has 16-bit products, the bulk of a job uses them and what it reports does not."""

import copy

import hyperexpert
import pytest
import torch
import transformers as hf
from hyperexpert import _engine, ops
from hyperexpert.calibration.data import gather
from hyperexpert.calibration.writing import Writer
from hyperexpert.engine.kernels import bf16_products
from hyperexpert.pipeline.workspace import Workspace
from tiny import LLAMA, VOCABULARY

pytestmark = pytest.mark.skipif(
    _engine.instruction_set() in ("portable", "neon"), reason="this CPU has no 16-bit products"
)


def test_the_factors_are_rounded_only_inside_the_context():
    x, weight = torch.randn(2, 128, 128, generator=torch.Generator().manual_seed(0))
    exact = ops.linear(x, weight)
    with bf16_products():
        rounded = ops.linear(x, weight)
        with bf16_products(False):
            assert torch.equal(ops.linear(x, weight), exact)
    assert torch.equal(ops.linear(x, weight), exact)
    least, most = (1e-3, 4e-3) if _engine.instruction_set().endswith("bf16") else (5e-5, 4e-4)
    assert least < (rounded - exact).norm() / exact.norm() < most


@torch.no_grad()
def test_shrinking_with_them_is_as_good_and_its_kl_is_exact(tokenizer):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.08}
    teacher = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**LLAMA | sizes)).eval()
    text = "".join(VOCABULARY[i] for i in torch.randint(4, 40, (5000,)))
    options = {"documents": text, "own_share": 0, "tokens": 4096, "generator": 0, "quiet": True}
    fast, exact = (
        hyperexpert.shrink(copy.deepcopy(teacher), tokenizer, 0.5, compute_dtype=dtype, **options)
        for dtype in (None, torch.float32)
    )
    kl, exact_kl = (model.shrink_record["held_out"]["kl"] for model in (fast, exact))
    assert kl != exact_kl and kl == pytest.approx(exact_kl, rel=0.2)
    batches = gather(Writer(teacher, tokenizer, 0, Workspace()), [text], 4096, 0).held_out
    by_token = []
    for batch in batches:
        wanted, given = (model(batch.ids).logits.log_softmax(-1) for model in (teacher, fast))
        by_token.append((wanted.exp() * (wanted - given)).sum(-1).flatten())
    assert kl == pytest.approx(torch.cat(by_token).mean().item(), rel=1e-5)
