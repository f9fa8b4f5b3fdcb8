"""The engine inside PyTorch: its op, and the students that run on it."""

import pytest
import torch
from hyperexpert.ops import generated, linear
from hyperexpert.runtime.block import Block, Form
from hyperexpert.runtime.hyper_expert import GemmaHyperExpert
from peer import PerTokenExpert
from torch.nn import functional
from torch.nn.utils import prune
from torch.testing import assert_close


def operands(transposed=False, bias=True):
    torch.manual_seed(0)
    weight = torch.randn(7, 5).T if transposed else torch.randn(5, 7)
    found = [torch.randn(3, 4, 14)[..., ::2], weight, *([torch.randn(5)] if bias else [])]
    return [tensor.requires_grad_() for tensor in found]


def with_gradients(out, inputs):
    return out, torch.autograd.grad(out.square().sum(), inputs)


def engine_nodes(node):
    """How many of the engine's products lead to this node of a backward graph."""
    earlier = (engine_nodes(n) for n, _ in node.next_functions if n is not None)
    return ("hyperexpert" in node.name()) + sum(earlier)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_linear_has_pytorchs_values_and_gradients(transposed, bias):
    given = operands(transposed, bias)
    out = linear(*given)
    assert engine_nodes(out.grad_fn) == 1
    assert_close(with_gradients(out, given), with_gradients(functional.linear(*given), given))


def test_the_op_is_registered_as_pytorch_requires():
    x, weight, bias = operands()
    torch.library.opcheck(
        torch.ops.hyperexpert.linear,
        (x[0].detach().requires_grad_(), weight, bias),
        test_utils=("test_schema", "test_autograd_registration", "test_faketensor"),
    )


def test_what_the_engine_cannot_take_goes_to_pytorch():
    x, weight, bias = given = operands()
    assert engine_nodes(linear(*(t.double() for t in given)).grad_fn) == 0
    assert linear(x[:0], weight).shape == (0, 4, 5)
    with torch.autocast("cpu", torch.bfloat16):
        assert linear(*given).dtype == torch.bfloat16
    batched = torch.func.vmap(lambda b: linear(x, weight, b))(bias.expand(2, 5))
    assert_close(batched[1], functional.linear(*given))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        linear(x, weight.T)


@pytest.mark.parametrize("sizes", [(12, 6, 3, 5), (4, 6, 4, 5), (3, 6, 5, 5)])
def test_an_expert_has_the_gradients_of_its_formula(sizes):
    torch.manual_seed(0)
    expert, plain = GemmaHyperExpert(*sizes), PerTokenExpert(*sizes).double()
    for parameter in expert.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    plain.load_state_dict(expert.state_dict())
    x = torch.randn(2, 9, expert.d, requires_grad=True)
    out = expert(x)
    assert engine_nodes(out.grad_fn) > 0
    found = with_gradients(out, [x, *expert.parameters()])
    expected = with_gradients(plain(x.double()), [x, *plain.parameters()])
    assert_close(found, expected, rtol=1e-4, atol=1e-5, check_dtype=False)


def test_a_block_runs_on_the_engine():
    tensors = {"base.up.weight": torch.randn(5, 4), "base.down.weight": torch.randn(4, 5)}
    block = Block(Form(4), tensors).requires_grad_()
    assert engine_nodes(block(torch.randn(16, 4)).grad_fn) == 2


def generator_operands():
    torch.manual_seed(0)
    shapes = [(9, 6), (9, 5), (18, 5), (18, 5), (9, 6)]
    return [(0.5 * torch.randn(shape)).requires_grad_() for shape in shapes]


def per_token(x, z, g_u, g_v, base):
    hidden = functional.gelu((z @ g_u.T).view(9, 3, 6) @ x[..., None], approximate="tanh")
    return base + ((z @ g_v.T).view(9, 6, 3) @ hidden)[..., 0]


@pytest.mark.parametrize("trained", [(0,), (1,), (2,), (3,), (4,), range(5)])
def test_generated_gives_just_the_gradients_that_are_wanted(trained):
    given = [t.requires_grad_(i in trained) for i, t in enumerate(generator_operands())]
    wanted = [given[i] for i in trained]
    out = generated(*given)
    assert engine_nodes(out.grad_fn) == 1
    assert_close(with_gradients(out, wanted), with_gradients(per_token(*given), wanted))


def test_generated_has_second_derivatives():
    def curvature(function):
        given = generator_operands()
        slopes = torch.autograd.grad(function(*given).square().sum(), given, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), given)

    assert_close(curvature(generated), curvature(per_token), rtol=1e-4, atol=1e-3)


def test_generated_is_registered_and_refuses_shapes_that_do_not_fit():
    x, z, g_u, g_v, base = given = generator_operands()
    utilities = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.hyperexpert.generated, given, test_utils=utilities)
    with pytest.raises(ValueError, match=r"g_v \[12, 5\] do not fit"):
        generated(x, z, g_u, g_v[:12], base)


def test_a_pruned_generator_follows_its_weights():
    expert, x = GemmaHyperExpert(6, 5, 3, 4), torch.randn(9, 6)
    prune.identity(expert.g_v, "weight")
    torch.nn.init.ones_(expert.g_v.weight_orig)
    assert not torch.equal(expert(x), x)
