"""Cuts documents into windows of tokens."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..runtime.families import family_of

DEFAULT_CONTEXT = 512
PIECE = 1 << 16  # Characters at once: a tokenizer takes hundreds of bytes for each token.
WORD = re.compile(r"(?<=\S) (?=\w)")
WHOLE_UP_TO = 8  # Times the limit: a text up to so long is tokenized whole to spread windows.
# Families whose instruction-tuned models are reported to collapse on text outside a turn.
NEED_TURNS, REQUEST = ("gemma4_text", "gemma4_unified_text"), "Write."


def start_tokens(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> list[int]:
    """[BOS] if the tokenizer adds it or the family needs it, and otherwise nothing."""
    bos = tokenizer.bos_token_id
    if bos is None:
        bos = getattr(config.get_text_config(), "bos_token_id", None)
    needed = family_of(config).needs_bos
    if needed and bos is None:
        raise ValueError("the model needs a BOS token, but neither tokenizer nor config has one")
    return [bos] if needed or tokenizer.encode("a")[:1] == [bos] else []


def needs_turns(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> bool:
    return bool(tokenizer.chat_template) and config.get_text_config().model_type in NEED_TURNS


def asking(tokenizer: PreTrainedTokenizerBase, question: str) -> list[int]:
    """A user's turn, and the opening of the model's."""
    messages = [{"role": "user", "content": question}]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except TemplateError as error:
        raise ValueError(f"the chat template fails on a user's question: {error}") from error
    return tokenize(tokenizer, str(text))


def text_start(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> list[int]:
    """What comes before plain text: the start tokens and, for a model that needs it, what makes
    the text its own turn."""
    start = start_tokens(tokenizer, config)
    if not needs_turns(tokenizer, config):
        return start
    turn = asking(tokenizer, REQUEST)
    return turn if turn[: len(start)] == start else start + turn


def tokenize(
    tokenizer: PreTrainedTokenizerBase, text: str, limit: int | None = None, at: int = 0
) -> list[int]:
    """The first `limit` tokens from character `at`, without tokenizing all of a large corpus."""
    ids: list[int] = []
    while at < len(text) and (limit is None or len(ids) < limit):
        end = at + (PIECE if limit is None else min(8 * (limit - len(ids)) + 256, PIECE))
        if end < len(text):  # Before a word, where a tokenizer would part the text anyway.
            end = max(
                (word.start() for word in WORD.finditer(text, (at + end) // 2, end)), default=end
            )
        ids += tokenizer.encode(text[at:end], add_special_tokens=False, verbose=False)
        at = end
    return ids[:limit]


def token_stream(
    documents: Iterable[str],
    tokenizer: PreTrainedTokenizerBase,
    start: list[int],
    limit: int | None,
    at: int = 0,
) -> list[int]:
    """The first `limit` tokens from character `at` of the first document, with EOS between them."""
    ids: list[int] = []
    eos = tokenizer.eos_token_id
    for document in documents:
        if limit is not None and len(ids) >= limit:
            break
        if ids and eos is not None and eos not in ids[-2:]:  # A chat may end with EOS and a LF.
            ids.append(eos)
        own = tokenize(tokenizer, document, None if limit is None else limit - len(ids) + 1, at)
        ids += own[1:] if start and own[:1] == start[:1] else own  # A chat template's own BOS.
        at = 0
    return ids[:limit]


def context_for(config: PreTrainedConfig, context: int | None) -> int:
    """The tokens in a sequence: as asked, or 512, or the model's limit."""
    longest: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
    context = context or min(DEFAULT_CONTEXT, longest or DEFAULT_CONTEXT)
    if not 2 <= context <= (longest or context):
        limit = f"from 2 to the model's {longest}" if longest else "at least 2"
        raise ValueError(f"`context` is {context}, but must be {limit}")
    return context


def token_sequences(
    documents: Sequence[str],
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    context: int | None = None,
    limit: int | None = None,
    *,
    spread: bool = False,
) -> tuple[Tensor, Tensor]:
    """At most `limit` tokens: windows [n, context], and a short or empty last one [time].

    Each begins with the model's `text_start`. With `spread`, the windows of a text that is longer
    than the limit lie evenly over all of it.
    """
    context, start = context_for(config, context), text_start(tokenizer, config)
    if len(start) >= context:
        raise ValueError(
            f"`context` is {context}, but the model's own turn opens with {len(start)} tokens"
        )
    step, count = context - len(start), (limit or 0) // context
    enough = WHOLE_UP_TO * limit if limit and count and spread else limit
    ids = token_stream(documents, tokenizer, start, enough)
    pieces = [ids[at : at + step] for at in range(0, len(ids), step)]
    if spread and count and len(ids) == enough:
        pieces = [p for p in _spread(documents, tokenizer, start, count, step) if len(p) == step]
    elif spread and 0 < count < len(ids) // step:
        pieces = [pieces[i * (len(ids) // step) // count] for i in range(count)]
    stream = [token for piece in pieces for token in start + piece]
    tokens = torch.tensor(stream[:limit], dtype=torch.long)
    vocabulary = config.get_text_config().vocab_size
    if len(tokens) and tokens.max() >= vocabulary:
        raise ValueError(f"token {tokens.max()} is past the model's {vocabulary} tokens")
    full = len(tokens) // context * context
    return tokens[:full].view(-1, context), tokens[full:]


def _spread(
    documents: Sequence[str],
    tokenizer: PreTrainedTokenizerBase,
    start: list[int],
    count: int,
    length: int,
) -> Iterator[list[int]]:
    """`length` tokens from each of `count` evenly spaced characters."""
    starts = [0, *accumulate(map(len, documents))]
    for at in (i * starts[-1] // count for i in range(count)):
        index = bisect_right(starts, at) - 1
        rest = (documents[i] for i in range(index, len(documents)))
        yield token_stream(rest, tokenizer, start, length, at - starts[index])


def windows_of(
    documents: Sequence[str],
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    limit: int | None = None,
) -> list[Tensor]:
    """Half in long windows, for late positions, and half in short ones, for many first tokens."""
    context = context_for(config, None)
    long, rest = token_sequences(documents, tokenizer, config, context, limit, spread=True)
    start = torch.tensor(text_start(tokenizer, config)).long()
    short = min(max(context // 4, 2 * len(start), 2), context)
    pieces = torch.cat([long[::2].flatten(), rest])
    if len(pieces) < short:
        return [pieces[None]]
    pieces = pieces[: len(pieces) // short * short].view(-1, short).clone()
    pieces[:, : len(start)] = start
    return [long[1::2], pieces]
