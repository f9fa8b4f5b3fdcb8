"""Reads users' text files as documents."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ..files import visible

JSON_LINES = (".jsonl", ".ndjson")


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
    if paths and not any(document.strip() for document in documents):
        raise ValueError(f"there is no text in {', '.join(map(str, paths))}")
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
