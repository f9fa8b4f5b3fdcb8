"""What a Block does beyond any teacher's: a generator, and experts that are absent or narrowed."""

import pytest
import torch
from hyperexpert.models.weights import read_block
from hyperexpert.runtime.block import Block, Form
from tiny import WIDTH, halved, tiny_model
from torch.nn import functional
from torch.testing import assert_close


def gelu(x):
    return functional.gelu(x, approximate="tanh")


def test_the_generator_is_v_gelu_u_n():
    torch.manual_seed(0)
    d, c, r = 6, 5, 3
    shapes = {"norm.weight": [d], "enc.weight": [c, d], "enc.bias": [c]}
    shapes |= {"g_u.weight": [r * d, c], "g_v.weight": [d * r, c]}
    t = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
    x = torch.randn(4, d, dtype=torch.float64)
    n = functional.rms_norm(functional.rms_norm(x, [d], t["norm.weight"], 1e-6), [d], eps=1e-5)
    z = gelu(n @ t["enc.weight"].T + t["enc.bias"])
    down, up = (z @ t["g_u.weight"].T).view(4, r, d), (z @ t["g_v.weight"].T).view(4, d, r)
    block = Block(Form(d, multiplier=0.5), t)
    assert_close(block(x), 0.5 * (up @ gelu(down @ n[:, :, None]))[:, :, 0])
    assert {k: v.data_ptr() for k, v in block.state_dict().items()} == {
        k: v.data_ptr() for k, v in t.items()
    }


def test_an_absent_expert_or_neuron_is_as_if_its_output_were_zero():
    model = tiny_model("mixtral")
    tensors = read_block(model, 0).state_dict()
    tensors = {k: t for k, t in tensors.items() if not k.startswith("experts.1.")}
    small = halved(read_block(model, 0))
    block = Block(small.form, tensors | small.experts["2"].state_dict(prefix="experts.2."))
    x = torch.randn(3, 20, WIDTH)
    change, layer = block(x), model.model.layers[0]
    layer.mlp.experts.down_proj.data[1] = 0
    layer.mlp.experts.down_proj.data[2, :, 12:] = 0
    assert_close(change, layer.mlp(layer.post_attention_layernorm(x)))
    assert block.parameters_per_token() == WIDTH + 4 * WIDTH + 2 * 3 * 24 * WIDTH


def test_a_block_with_no_tensors_changes_nothing():
    assert torch.equal(Block(Form(4), {})(torch.ones(2, 4)), torch.zeros(2, 4))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("base.gaet.weight", "lacks its weight"),
        ("enc.weight", "lacks its weight"),
        ("experts.0.up.weight", "lacks its weight"),
        ("nrom.weight", r"no use for nrom\.weight"),
    ],
)
def test_no_tensor_is_ignored(name, message):
    with pytest.raises(ValueError, match=message):
        Block(Form(4), {name: torch.ones(4, 4)})
