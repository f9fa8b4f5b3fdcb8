"""Loads a Hugging Face model, and cuts a text into batches of its tokens."""

from argparse import Namespace
from pathlib import Path

import torch
from families import family_of
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

DEFAULT_CONTEXT = 512


def load_config(name: str) -> PreTrainedConfig:
    """The text model's config. It refuses an unknown family before any weight is fetched."""
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise ValueError(f"there is no model folder {name}")
    config: PreTrainedConfig = AutoConfig.from_pretrained(name).get_text_config()
    family_of(config)
    return config


def load_model(name: str, device: str) -> PreTrainedModel:
    """The model in its checkpoint's dtype, ready for inference."""
    target = torch.device(device)
    if not torch.get_device_module(target).is_available():
        raise ValueError(f"PyTorch cannot use the device '{device}' on this machine")
    model: PreTrainedModel = AutoModelForCausalLM.from_pretrained(name, dtype="auto")
    model.config.output_router_logits = False  # Their loss is for training, and needs every router.
    module: torch.nn.Module = model
    module.to(target).eval()
    return model


def read_text(path: Path, *, held_out: bool, whole: bool) -> str:
    """The last tenth of the characters if held_out, or else the rest; with LF ends and no BOM."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error
    if whole:
        return text
    split = len(text) - len(text) // 10
    return text[split:] if held_out else text[:split]


def tokenize(tokenizer: PreTrainedTokenizerBase, text: str, limit: int | None) -> list[int]:
    """The first `limit` tokens, found without tokenizing all of a large corpus."""
    # A cut changes only the last few tokens, so ask for more than are kept.
    wanted = None if limit is None else limit + 64
    characters = len(text) if wanted is None else 4 * wanted
    while True:
        ids: list[int] = tokenizer.encode(
            text[:characters], add_special_tokens=False, verbose=False
        )
        if characters >= len(text) or (wanted is not None and len(ids) >= wanted):
            return ids[:limit]
        characters *= 2


def text_batches(flags: Namespace, config: PreTrainedConfig, *, held_out: bool) -> list[Tensor]:
    """At most flags.tokens tokens, as batches [sequences, time].

    Each sequence starts with BOS if the tokenizer adds one. A short last sequence is a batch of
    its own, so nothing is ever padded.
    """
    longest = config.max_position_embeddings
    context = flags.context or min(DEFAULT_CONTEXT, longest)
    if not 2 <= context <= longest:
        raise ValueError(f"--context is {context}, but must be from 2 to the model's {longest}")
    text = read_text(flags.text, held_out=held_out, whole=flags.whole_text)
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    ids = tokenize(tokenizer, text, flags.tokens)
    if len(ids) < 2:
        part = "" if flags.whole_text else "last tenth of " if held_out else "first 90 % of "
        raise ValueError(f"too little text: {len(ids)} tokens from the {part}file {flags.text}")

    start = [i for i in tokenizer.encode("a")[:1] if i == tokenizer.bos_token_id]
    step = context - len(start)
    stream = [token for at in range(0, len(ids), step) for token in start + ids[at : at + step]]
    tokens = torch.tensor(stream[: flags.tokens])
    if tokens.max() >= config.vocab_size:
        raise ValueError(f"token {tokens.max()} is past the model's {config.vocab_size} tokens")
    full = len(tokens) // context * context
    batches = [*torch.split(tokens[:full].view(-1, context), flags.batch), tokens[None, full:]]
    return [batch for batch in batches if batch.numel()]
