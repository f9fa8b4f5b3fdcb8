"""The config and the batches of tokens that teacher_parser's flags ask for."""

from argparse import Namespace
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedConfig

from ..families import load_families
from ..teacher import load_config, start_tokens
from ..text import context_for, read_documents, read_plain, split_last_tenth, token_sequences


def teacher_config(flags: Namespace) -> PreTrainedConfig:
    if flags.family:
        load_families(flags.family)
    return load_config(flags.model)


def read_text(path: Path, *, held_out: bool, whole: bool) -> str:
    """The last tenth of the characters if held_out, or else the rest; with LF ends and no BOM."""
    text = read_plain(path)
    return text if whole else "".join(split_last_tenth([text])[held_out])


def text_batches(flags: Namespace, config: PreTrainedConfig, *, held_out: bool) -> list[Tensor]:
    """At most flags.tokens tokens, as batches [sequences, time].

    Each sequence starts with BOS if the model needs it. A short last sequence is a batch of its
    own, so nothing is ever padded.
    """
    context = context_for(config, flags.context)
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    documents = read_documents([flags.text], tokenizer)
    if not flags.whole_text:
        documents = split_last_tenth(documents)[held_out]
    windows, last = token_sequences(documents, tokenizer, config, context, flags.tokens)
    count = windows.numel() + len(last)
    if count < 2 or (count != flags.tokens and count < 2 + len(start_tokens(tokenizer, config))):
        part = (
            "" if flags.whole_text else "the last tenth of " if held_out else "the first 90 % of "
        )
        raise ValueError(f"too little text: {count} tokens from {part}{flags.text}")
    return [batch for batch in (*torch.split(windows, flags.batch), last[None]) if batch.numel()]
