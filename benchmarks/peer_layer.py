"""What the engine does to a dense layer in `shrink`, in plain PyTorch: the twin for students.py."""

import torch
from hyperexpert.runtime.block import Block
from torch import Tensor

BATCH, RIDGE = 512, 0.01


def predicted_kl(block: Block, x: Tensor, y: Tensor, sensitivity: Tensor) -> Tensor:
    error: Tensor = x + block(x) - y
    return torch.mean((error @ sensitivity * error).sum(1) / y.square().sum(1)) / 2


@torch.no_grad()
def neuron_gram(block: Block, x: Tensor, y: Tensor) -> Tensor:
    assert block.base is not None
    gram = torch.zeros(2 * block.widths())
    for rows, targets in zip(torch.split(x, BATCH), torch.split(y, BATCH), strict=True):
        h = block.base.hidden(block.part("norm", rows)) / targets.norm(dim=1, keepdim=True)
        gram.addmm_(h.T, h)
    return gram / len(x)


@torch.no_grad()
def narrowed(block: Block, gram: Tensor, sensitivity: Tensor, width: int) -> Block:
    """The elimination of shrink/pruner.hpp, in fp32 and in the same steps. Within a step it takes
    the cheapest neurons at once, which is less work than the engine does."""
    tensors, d, sizes = block.state_dict(), block.form.d, gram.diag().sqrt()
    unit = gram / sizes.outer(sizes) + RIDGE * torch.eye(len(gram))
    outputs, kept = sizes[:, None] * tensors["base.down.weight"].T, torch.arange(len(gram))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(unit))
    table = torch.cat([outputs, outputs @ sensitivity], 1)
    while len(kept) > width:
        count = min(max(len(kept) // 48, 16), 192, len(kept) - width)
        order = ((table[:, :d] * table[:, d:]).sum(1) / inverse.diag()).argsort()
        gone, left = order[:count], order[count:].sort().values
        shares = torch.linalg.solve(inverse[gone][:, gone], inverse[gone][:, left]).T
        table = table[left].addmm_(shares, table[gone], alpha=-1)
        inverse = inverse[left[:, None], left].addmm_(shares, inverse[gone][:, left], alpha=-1)
        kept = kept[left]
    tensors = {name: t[kept] for name, t in tensors.items() if "down" not in name}
    down = (table[:, :d] / sizes[kept, None]).T.contiguous()
    return Block(block.form, tensors | {"base.down.weight": down})


def fit_layer(block: Block, x: Tensor, y: Tensor, sensitivity: Tensor, width: int) -> None:
    """On nine tenths of the rows, with two passes of training, and the rest held out."""
    rows = len(x) * 9 // 10
    student = narrowed(block, neuron_gram(block, x[:rows], y[:rows]), sensitivity, width)
    optimizer = torch.optim.AdamW(student.requires_grad_().parameters(), lr=1e-5, fused=True)

    @torch.no_grad()
    def held_out() -> list[Tensor]:
        pieces = zip(torch.split(x[rows:], BATCH), torch.split(y[rows:], BATCH), strict=True)
        return [predicted_kl(student, *piece, sensitivity) for piece in pieces]

    held_out()
    for batch in torch.split(torch.cat([torch.randperm(rows) for _ in range(2)]), BATCH):
        optimizer.zero_grad()
        torch.autograd.backward(predicted_kl(student, x[batch], y[batch], sensitivity))
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1)
        optimizer.step()
    held_out()
