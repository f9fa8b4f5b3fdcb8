"""Reads users' text files as documents, and cuts documents into windows of tokens."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from .files import visible
from .teacher import start_tokens

DEFAULT_CONTEXT = 512
JSON_LINES = (".jsonl", ".ndjson")
WHOLE_UP_TO = 8  # Times the limit: a text up to so long is tokenized whole to spread windows.


def read_plain(path: Path) -> str:
    """UTF-8 text, with LF ends and no BOM."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path} is not UTF-8 text: line {line} has the byte {error.object[error.start]:#x}. "
            "If it is UTF-16 or Windows-1252, save it as UTF-8; if it is compressed, unpack it"
        ) from error
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise ValueError(
            f"{path} has a NUL byte in line {line}, so it is probably UTF-16 or not text at all. "
            "Save it as UTF-8"
        )
    return text


def read_documents(paths: Sequence[str | Path], tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """One for each plain file, and for each line of a .jsonl file; folders are read in name order.

    A line has `text`, or `messages`, which go through the tokenizer's chat template.
    """
    documents: list[str] = []
    for path in map(Path, paths):
        if not (files := list(_files(path))):
            raise ValueError(f"the folder {path} holds no files")
        for file in files:
            if file.suffix.lower() == ".json":
                raise ValueError(
                    f"{file} could be records or text. Name it .jsonl if each line is a record "
                    'with "text" or "messages", or .txt to read it as it stands'
                )
            is_records = file.suffix.lower() in JSON_LINES
            documents += _records(file, tokenizer) if is_records else [read_plain(file)]
    return [document for document in documents if document]


def _files(path: Path) -> Iterable[Path]:
    return chain.from_iterable(map(_files, visible(path))) if path.is_dir() else [path]


def _records(path: Path, tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    for number, line in enumerate(read_plain(path).split("\n"), 1):
        try:
            if line.strip():
                document = _document(json.loads(line), tokenizer)
                if b"\0" in document.encode():  # Which also refuses half a surrogate pair.
                    raise ValueError("its text has a NUL, so it was probably decoded wrongly")
                yield document
        except json.JSONDecodeError as error:
            cause = f"{error.msg} at column {error.colno}; each line must be one JSON object"
            raise ValueError(f"{path}, line {number}: {cause}") from error
        except (ValueError, TypeError, TemplateError) as error:
            raise ValueError(f"{path}, line {number}: {error}") from error


def _document(record: Any, tokenizer: PreTrainedTokenizerBase) -> str:
    if not isinstance(record, dict):
        raise ValueError(f"it must be a JSON object, but is {json.dumps(record):.60}")
    text, messages = record.get("text"), record.get("messages")
    if messages is None:
        if text is None and "text" in record:  # An empty cell of the table that it came from.
            return ""
        if not isinstance(text, str):
            raise ValueError(
                f'it needs a string "text" or a list "messages": {json.dumps(record):.80}'
            )
        return text
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise ValueError('"messages" must list objects with the strings "role" and "content"')
    if not tokenizer.chat_template:
        raise ValueError('it has "messages", but the model has no chat template: give "text"')
    # Templates compare roles exactly, and most print one that they do not know.
    messages = [message | {"role": message["role"].strip().lower()} for message in messages]
    return str(tokenizer.apply_chat_template(messages, tools=record.get("tools"), tokenize=False))


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    return isinstance(message.get("content"), str) or bool(message.get("tool_calls"))


def split_last_tenth(documents: Sequence[str]) -> tuple[list[str], list[str]]:
    """The first nine tenths of the characters, and the rest."""
    if not documents:
        return [], []
    starts = [0, *accumulate(map(len, documents))]
    cut = starts[-1] - starts[-1] // 10
    index = min(bisect_right(starts, cut), len(documents)) - 1
    head, tail = documents[index][: cut - starts[index]], documents[index][cut - starts[index] :]
    first, last = [*documents[:index], head], [tail, *documents[index + 1 :]]
    return list(filter(None, first)), list(filter(None, last))


def tokenize(tokenizer: PreTrainedTokenizerBase, text: str, limit: int | None) -> list[int]:
    """The first `limit` tokens, found without tokenizing all of a large corpus."""
    return _tokens_from(tokenizer, text, 0, limit)


def _tokens_from(
    tokenizer: PreTrainedTokenizerBase, text: str, at: int, limit: int | None
) -> list[int]:
    # A cut changes only the last few tokens, so ask for more than are kept.
    wanted = None if limit is None else limit + 64
    characters = len(text) if wanted is None else 4 * wanted
    while True:
        piece = text[at : at + characters]
        ids: list[int] = tokenizer.encode(piece, add_special_tokens=False, verbose=False)
        if at + characters >= len(text) or (wanted is not None and len(ids) >= wanted):
            return ids[:limit]
        characters *= 2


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
        own = _tokens_from(tokenizer, document, at, None if limit is None else limit - len(ids) + 1)
        ids += own[1:] if start and own[:1] == start else own  # A chat template's own BOS.
        at = 0
    return ids[:limit]


def context_for(config: PreTrainedConfig, context: int | None) -> int:
    """The tokens in a sequence: as asked, or 512, or the model's limit."""
    longest: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
    context = context or min(DEFAULT_CONTEXT, longest or DEFAULT_CONTEXT)
    if not 2 <= context <= (longest or context):
        limit = f"from 2 to the model's {longest}" if longest else "at least 2"
        raise ValueError(f"--context is {context}, but must be {limit}")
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

    Each begins with the model's start tokens. With `spread`, the windows of a text that is longer
    than the limit lie evenly over all of it.
    """
    context, start = context_for(config, context), start_tokens(tokenizer, config)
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


def token_windows(
    documents: Sequence[str],
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    context: int | None = None,
    limit: int | None = None,
    *,
    spread: bool = False,
) -> Tensor:
    """The full windows of token_sequences, [n, context]. A short text has none."""
    return token_sequences(documents, tokenizer, config, context, limit, spread=spread)[0]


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
