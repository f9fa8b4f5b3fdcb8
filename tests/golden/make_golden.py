"""Writes the golden files that the C++ tests compare against: `python make_golden.py [DIR]`.

Initial weights and inputs are non-zero and exact in bf16, so one float64 result serves float,
double and bfloat16. Weights are stored in fp32, expected values in float64 and tokens in int64.
`losses` holds the loss before each of ten AdamW steps on one batch (lr 1e-3, decay 0.01),
`grad.*` the first step's gradients and `trained.*` the parameters after the last.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file, save_model
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples" / "pytorch"))
from hyper_expert import GemmaHyperExpert
from micro_deepseek import Config, MicroDeepSeek

STEPS = 10
NEW_TOKENS = 16
MODEL = Config(vocab_size=19, block_size=10, n_layer=2, n_head=2, n_embd=12, dropout=0.0)
MODEL_SEED = 21  # Chosen for the margins that this script prints.
CANDIDATES = 2048


def exact(values: Tensor) -> Tensor:
    """Rounded to bf16, held in float64."""
    return values.bfloat16().double()


def randomize(module: nn.Module, std: Callable[[str], float]) -> None:
    """Norm weights lie around 1, everything else around 0."""
    for name, parameter in module.double().named_parameters():
        mean = 1.0 if "ln" in name else 0.0
        parameter.detach().copy_(exact(mean + std(name) * torch.randn_like(parameter)))


def train(module: nn.Module, loss_of: Callable[[], Tensor]) -> dict[str, Tensor]:
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-3)
    record, losses = {}, []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of()
        torch.autograd.backward(loss)
        if step == 0:
            for name, parameter in module.named_parameters():
                assert parameter.grad is not None, f"{name} has no gradient"
                record[f"grad.{name}"] = parameter.grad.clone()
        optimizer.step()
        losses.append(loss.detach())
    trained = {f"trained.{name}": parameter for name, parameter in module.named_parameters()}
    return record | trained | {"losses": torch.stack(losses)}


def write(path: Path, tensors: dict[str, Tensor]) -> None:
    save_file(
        {name: t.detach().contiguous() for name, t in tensors.items()}, path, {"format": "pt"}
    )


def write_expert(folder: Path, stem: str, *, normalize: bool) -> None:
    torch.manual_seed(1 + normalize)
    expert = GemmaHyperExpert(d=12, c=7, r=3, b=5, normalize=normalize)
    randomize(expert, lambda name: 0.2 if name == "g_u.weight" else 0.3)
    if normalize:
        expert.input_scale = exact(0.25 + 2 * torch.rand(expert.d))
    state = {name: tensor.float() for name, tensor in expert.state_dict().items()}
    write(folder / f"{stem}_weights.safetensors", state)

    x, y = exact(torch.randn(2, 2, 9, expert.d))
    x = x.clone().requires_grad_()

    def rel_mse() -> Tensor:
        loss: Tensor = (expert(x) - y).square().sum() / y.square().sum()
        return loss

    expected = {"x": x, "y": y.clone(), "output": expert(x), "base": expert.base(x)}
    expected |= {"loss": rel_mse(), "grad.x": torch.autograd.grad(rel_mse(), x)[0]}
    write(folder / f"{stem}_expected.safetensors", expected | train(expert, rel_mse))


def write_gated(folder: Path, tokens: int = 11, d: int = 10, c: int = 13, r: int = 5) -> None:
    """The gated op from its definition. The codes take few values, so most choices meet a tie."""
    torch.manual_seed(0)
    shapes = {"x": (tokens, d), "u": (r * c, d), "v": (r * c, d), "dy": (tokens, d)}
    tensors = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    tensors["z"] = (torch.randn(tokens, c) * 2).round().bfloat16() / 2
    x, z, u, v = inputs = [tensors[name].double().requires_grad_() for name in "xzuv"]

    def gated(token: Tensor, codes: Tensor, top_k: int) -> Tensor:
        down, up = u.view(r, c, d), v.view(r, c, d)
        chosen = codes.argsort(descending=True, stable=True)[:top_k]
        return torch.stack([codes[k] * (up[:, k].T @ (down[:, k] @ token)) for k in chosen]).sum(0)

    for top_k in (1, 3, 9, c):
        y = tensors[f"{top_k}.y"] = torch.stack([gated(x[t], z[t], top_k) for t in range(tokens)])
        gradients = torch.autograd.grad(y, inputs, tensors["dy"].double())
        tensors |= {f"{top_k}.d{name}": g for name, g in zip("xzuv", gradients, strict=True)}
    write(folder / "gated.safetensors", tensors)


def margin(logits: Tensor, k: int) -> Tensor:
    """How far the k-th largest logit lies above the next."""
    top = logits.topk(k + 1).values
    return top[..., k - 1] - top[..., k]


@torch.no_grad()
def routing_margins(model: MicroDeepSeek, ids: Tensor) -> Tensor:
    """Each sequence's narrowest top-k margin, over its tokens and the layers."""
    gate_logits = torch.stack(model.hidden_states(ids)[1]).view(MODEL.n_layer, *ids.shape, -1)
    return margin(gate_logits, MODEL.top_k).amin((0, 2))


@torch.no_grad()
def safest_greedy_text(model: MicroDeepSeek) -> Tensor:
    """Of many greedy texts, the varied one that rounding is least likely to change."""
    prompts = torch.randint(MODEL.vocab_size, (CANDIDATES // 4, 3))
    texts = model.generate(prompts, NEW_TOKENS, temperature=0).clone()
    prefixes = [texts[:, :end][:, -MODEL.block_size :] for end in range(3, texts.shape[1])]
    argmax = torch.stack([margin(model.next_logits(ids), 1) for ids in prefixes]).amin(0)
    routing = torch.stack([routing_margins(model, ids) for ids in prefixes]).amin(0)
    varied = torch.tensor([len(text[MODEL.block_size :].unique()) >= 5 for text in texts])
    best = (torch.minimum(argmax, 4 * routing) * varied).argmax()
    assert varied[best], "every greedy text is nearly constant: choose another MODEL_SEED"
    print(f"greedy: argmax margin {argmax[best]:.3f}, routing margin {routing[best]:.3f}")
    return texts[best]


def model_expected(model: MicroDeepSeek, ids: Tensor, targets: Tensor) -> dict[str, Tensor]:
    margins = []

    def loss_of() -> Tensor:
        margins.append(float(routing_margins(model, ids).min()))
        return model.forward(ids, targets).loss

    expected = model.forward(ids, targets)._asdict() | train(model, loss_of)
    print(f"training: routing margin {margins[0]:.3f} at first, {min(margins):.3f} at least")
    return expected | {"ids": ids, "targets": targets}


def write_model(folder: Path) -> None:
    torch.manual_seed(MODEL_SEED)
    initial = MicroDeepSeek(MODEL)
    randomize(initial, lambda name: 0.4 if "gate" in name or name.startswith("w") else 0.2)
    initial.ln_f.weight.detach()[::2] *= -1  # Or the tied head would only repeat the last token.
    candidates = torch.randint(MODEL.vocab_size, (CANDIDATES, 7))
    ids = candidates[routing_margins(initial, candidates).topk(2).indices]
    targets = torch.randint_like(ids, MODEL.vocab_size)
    targets[1, 2] = -100
    greedy = safest_greedy_text(initial)

    for stem, detach in (("attached", False), ("detached", True)):
        model = MicroDeepSeek(replace(MODEL, detach_routing_weights=detach)).double()
        model.load_state_dict(initial.state_dict())
        text = {"prompt": greedy[:3].clone(), "greedy": greedy}
        write(folder / f"model_{stem}.safetensors", model_expected(model, ids, targets) | text)
    save_model(initial.float(), str(folder / "model_weights.safetensors"), {"format": "pt"})


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    write_expert(folder, "expert", normalize=False)
    write_expert(folder, "normalized", normalize=True)
    write_gated(folder)
    write_model(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
