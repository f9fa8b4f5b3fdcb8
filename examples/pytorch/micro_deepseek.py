"""MicroDeepSeek in PyTorch: the source of the golden files and the peer in benchmarks.

Its state dict has the names and shapes of the C++ model's files.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

NORM_EPS = 1e-5
ROUTER_LOSS_SCALE = 0.01
RENORMALIZE_EPS = 1e-6


@dataclass(frozen=True)
class Config:
    vocab_size: int
    block_size: int
    n_layer: int = 2
    n_head: int = 4
    n_embd: int = 128
    dropout: float = 0.1
    num_experts: int = 4
    top_k: int = 2
    detach_routing_weights: bool = False  # If set, only the router loss trains the gate.


class Losses(NamedTuple):
    logits: Tensor
    loss: Tensor  # cross_entropy + router_loss
    cross_entropy: Tensor
    router_loss: Tensor


class KeyValueCache:
    """One layer's keys and values. It takes a whole prompt first, then a token at a time."""

    def __init__(self, config: Config, batch: int, like: Tensor) -> None:
        shape = (batch, config.n_head, config.block_size, config.n_embd // config.n_head)
        self.keys, self.values = like.new_empty(shape), like.new_empty(shape)
        self.length = 0

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        begin, self.length = self.length, self.length + keys.shape[2]
        self.keys[:, :, begin : self.length] = keys
        self.values[:, :, begin : self.length] = values
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]


class CausalSelfAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, window = config.n_embd, config.block_size
        if width % config.n_head:
            raise ValueError(f"n_head = {config.n_head} does not divide n_embd = {width}")
        self.config = config
        self.q, self.k, self.v, self.proj = (nn.Linear(width, width, bias=False) for _ in range(4))
        # Fused attention does not read the mask, but model files hold it.
        self.register_buffer("mask", torch.ones(1, 1, window, window).tril())

    def forward(self, x: Tensor, cache: KeyValueCache | None = None) -> Tensor:
        split = (*x.shape[:2], self.config.n_head, -1)
        q, k, v = (linear(x).view(split).transpose(1, 2) for linear in (self.q, self.k, self.v))
        if cache is not None:
            k, v = cache.extend(k, v)
        dropout = self.config.dropout if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(
            q, k, v, dropout_p=dropout, is_causal=x.shape[1] > 1
        )
        return functional.dropout(self.proj(mixed.transpose(1, 2).flatten(2)), dropout)


class MoEExpert(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width, bias=False)
        self.fc2 = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.fc2(functional.gelu(self.fc1(x)))
        return out


class TopKRouter(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        if not 1 <= config.top_k <= config.num_experts:
            raise ValueError(f"top_k = {config.top_k} is not in 1..{config.num_experts}")
        self.config = config
        self.gate = nn.Linear(config.n_embd, config.num_experts, bias=False)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Weights [tokens, k], the chosen experts [tokens, k], and the gate's logits."""
        logits = self.gate(tokens)
        weights, chosen = logits.softmax(1).topk(self.config.top_k)
        if self.config.detach_routing_weights:
            weights = weights.detach()
        return weights / (weights.sum(1, keepdim=True) + RENORMALIZE_EPS), chosen, logits


class MoEFeedForward(nn.Module):
    """Experts that get no token are not run, so their gradient stays None."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.router = TopKRouter(config)
        self.experts = nn.ModuleList(MoEExpert(config.n_embd) for _ in range(config.num_experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, shaped as x, and the gate's logits."""
        tokens = x.flatten(0, -2)
        weights, chosen, logits = self.router(tokens)
        out = self._mix_experts(tokens, weights, chosen.flatten())
        return functional.dropout(out.view_as(x), self.config.dropout, self.training), logits

    # The loads change with every batch, and torch.compile would compile again for each.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _mix_experts(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        if len(tokens) == 1:  # Decoding: nothing to sort.
            return weights @ torch.cat([self.experts[e](tokens) for e in chosen.tolist()])
        order = chosen.argsort(stable=True)
        rows = order // self.config.top_k
        loads = chosen.bincount(minlength=self.config.num_experts).tolist()
        groups = zip(self.experts, torch.split(tokens.index_select(0, rows), loads), strict=True)
        outputs = torch.cat([expert(group) for expert, group in groups if len(group)])
        weighted = outputs * weights.flatten()[order, None]
        return weighted.new_zeros(tokens.shape).index_add_(0, rows, weighted)


class MoEBlock(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.ln1 = nn.RMSNorm(config.n_embd, NORM_EPS)
        self.attn = CausalSelfAttention(config)
        self.ln2 = nn.RMSNorm(config.n_embd, NORM_EPS)
        self.moe = MoEFeedForward(config)

    def forward(self, x: Tensor, cache: KeyValueCache | None = None) -> tuple[Tensor, Tensor]:
        """The output and the gate's logits."""
        x = x + self.attn(self.ln1(x), cache)
        change, gate_logits = self.moe(self.ln2(x))
        return x + change, gate_logits


class MicroDeepSeek(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.block_size, config.n_embd)
        self.blocks = nn.ModuleList(MoEBlock(config) for _ in range(config.n_layer))
        self.ln_f = nn.RMSNorm(config.n_embd, NORM_EPS)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.lm_head.weight = self.wte.weight
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, ids: Tensor, targets: Tensor) -> Losses:
        """ids and targets are [batch, time]; a target of -100 is ignored."""
        hidden, gate_logits = self.hidden_states(ids)
        logits = self.lm_head(self.ln_f(hidden))
        cross_entropy = functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        router_loss = ROUTER_LOSS_SCALE * torch.stack(gate_logits).square().mean((1, 2)).sum()
        return Losses(logits, cross_entropy + router_loss, cross_entropy, router_loss)

    def hidden_states(
        self, ids: Tensor, caches: list[KeyValueCache] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The last block's output for ids that follow the cached ones, and each gate's logits."""
        begin = caches[0].length if caches else 0
        end = begin + ids.shape[1]
        if end > self.config.block_size:
            raise ValueError(f"{end} tokens exceed block_size = {self.config.block_size}")
        x = self.wte(ids) + self.wpe.weight[begin:end]
        gate_logits = []
        for index, block in enumerate(self.blocks):
            x, logits = block(x, caches[index] if caches else None)
            gate_logits.append(logits)
        return x, gate_logits

    def next_logits(self, ids: Tensor, caches: list[KeyValueCache] | None = None) -> Tensor:
        """Logits [batch, vocab] of the token after ids."""
        window = self.config.block_size
        if caches and ids.shape[1] <= window:
            hidden, _ = self.hidden_states(ids[:, caches[0].length :], caches)
        else:  # Positions are absolute, so a cache cannot slide with the window.
            hidden, _ = self.hidden_states(ids[:, -window:])
        logits: Tensor = self.lm_head(self.ln_f(hidden[:, -1]))
        return logits

    @torch.inference_mode()
    def generate(
        self,
        ids: Tensor,
        max_new_tokens: int,
        *,
        temperature: float = 1.0,
        top_k: int = 40,
        use_cache: bool = True,
    ) -> Tensor:
        """The prompts [batch, time], then new tokens. Temperature 0 is greedy; top_k 0 is all."""
        if temperature < 0:
            raise ValueError(f"temperature = {temperature} is negative")
        was_training = self.training
        self.eval()
        caches = None
        if use_cache:
            caches = [KeyValueCache(self.config, len(ids), self.wte.weight) for _ in self.blocks]
        for _ in range(max_new_tokens):
            ids = torch.cat([ids, sample(self.next_logits(ids, caches), temperature, top_k)], 1)
        self.train(was_training)
        return ids


def sample(logits: Tensor, temperature: float, top_k: int) -> Tensor:
    """One token [batch, 1] from the top_k logits and any that tie with the k-th."""
    if temperature == 0:
        return logits.argmax(1, keepdim=True)
    if 0 < top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    return (logits / temperature).softmax(1).multinomial(1)
