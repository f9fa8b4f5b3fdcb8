"""Reads users' files as documents. `read_file` has a branch for each format.

All of the text is read once, as a stream, and only a sample as large as the job can use is kept.
"""

import bz2
import codecs
import csv
import gzip
import hashlib
import heapq
import io
import json
import lzma
import random
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import ijson
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ..files import size_text, visible
from .records import CHAT_EXTRAS, CHAT_FIELDS, FIELDS, NotTextError, document_of
from .tables import Header, find_header, numbered_rows

OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
JSON_LINES, TABLES = (".jsonl", ".ndjson"), (".csv", ".tsv")
LARGEST_JSON_VALUE = 5_000_000  # Bytes. Parsed, it takes ten times as many.
PASSAGE = 16_384  # Characters that are kept or dropped together.
CHARACTERS_PER_TOKEN, LEAST_SAMPLE = 8, 1 << 22  # Generous: English has about 4.

T = TypeVar("T")


@dataclass
class Text:
    """A sample of a text: each passage's position, whether it starts a document, and itself."""

    passages: list[tuple[int, bool, str]] = field(default_factory=list)
    characters: int = 0  # Of the whole text, as is the digest.
    digest: str | None = None

    def documents(self, begin: int = 0, end: int | None = None) -> list[str]:
        """What is kept of those characters. Neighbouring passages are joined again."""
        found, reached = list[list[str]](), None
        for position, starts, passage in self.passages:
            stop = None if end is None else max(end - position, 0)
            if piece := passage[max(begin - position, 0) : stop]:
                found += [[]] if starts or position != reached else []
                found[-1].append(piece)
                reached = position + len(passage)
        return ["".join(pieces) for pieces in found]

    @property
    def last_tenth(self) -> int:
        """Where it begins."""
        return self.characters - self.characters // 10


def read_text(
    paths: Sequence[str | Path],
    tokenizer: PreTrainedTokenizerBase,
    tokens: int,
    *,
    text_field: str | None = None,
    from_start: bool = False,
    say: Callable[[str], object] = lambda _line: None,
) -> Text:
    """Keeps enough for so many tokens: passages from all over the text, or its first ones."""
    text, digest, draws, skipped = Text(), hashlib.sha256(b'["'), random.Random(0), list[str]()
    kept: list[tuple[float, int, bool, str]] = []  # A heap: the first to be dropped is on top.
    room = max(CHARACTERS_PER_TOKEN * tokens, LEAST_SAMPLE)
    read = partial(_passages, tokenizer=tokenizer, text_field=text_field)
    for number, passage in chain.from_iterable(map(read, text_files(paths, read, skipped))):
        # The digest is that of json.dumps(all the documents).
        digest.update(b'", "' * (number == 0 < text.characters))
        digest.update(json.dumps(passage)[1:-1].encode())
        rank = -text.characters if from_start else draws.random()
        heapq.heappush(kept, (rank, text.characters, number == 0, passage))
        text.characters, room = text.characters + len(passage), room - len(passage)
        while room + len(kept[0][3]) <= 0:
            room += len(heapq.heappop(kept)[3])
    note = skipped_note(skipped, "text")
    if paths and not any(passage.strip() for *_, passage in kept):
        raise ValueError(f"there is no text in {', '.join(map(str, paths))}. {note}".strip(". "))
    if note:
        say(note)
    digest.update(b'"]')
    text.passages = sorted(entry[1:] for entry in kept)
    text.digest = digest.hexdigest()[:16] if kept else None
    return text


def text_files(
    paths: Sequence[str | Path], read: Callable[[Path], Iterable[object]], skipped: list[str]
) -> Iterator[Path]:
    """A file that is named must be text. In a folder, others are noted in `skipped`."""
    seen = set[Path]()  # Links may lead anywhere, also back to the root.

    def within(folder: Path) -> Iterator[Path]:
        seen.add(folder.resolve())
        for path in visible(folder):
            if not (path.is_dir() or path.is_file()):
                skipped.append(f"{path} is a broken link, or no regular file")
            elif path.resolve() in seen:
                continue
            elif path.is_dir():
                yield from within(path)
            else:
                seen.add(path.resolve())
                if why := _why_not_text(path, read):
                    skipped.append(why)
                else:
                    yield path

    for path in map(Path, paths):
        yield from within(path) if path.is_dir() else [path]


def _why_not_text(path: Path, read: Callable[[Path], Iterable[object]]) -> str | None:
    """A data set is judged by its first record, so that a fault in a later one is an error."""
    is_data_set = _format_of(path) in (*JSON_LINES, ".parquet")
    try:
        deque(islice(read(path), 1 if is_data_set else None), maxlen=0)
    except ValueError as error:
        if (is_data_set or _format_of(path) in TABLES) and not isinstance(error, NotTextError):
            raise
        return str(error)
    return None


def skipped_note(skipped: Sequence[str], kind: str) -> str:
    if not skipped:
        return ""
    return f"skipped {len(skipped)} files that are not {kind}, such as: {skipped[0]}"


def _format_of(path: Path) -> str:
    """Editors and browsers add .txt to a name."""
    own = path.with_suffix("") if path.suffix.lower() in OPENERS else path
    outer, inner = own.suffix.lower(), own.with_suffix("").suffix.lower()
    return inner if outer == ".txt" and inner in (*JSON_LINES, *TABLES, ".json") else outer


def _passages(
    path: Path, tokenizer: PreTrainedTokenizerBase, text_field: str | None
) -> Iterator[tuple[int, str]]:
    """Each with its number within its document."""

    def of_record(record: Any) -> Iterable[tuple[int, str]]:
        text = checked(document_of(record, tokenizer, text_field))
        return enumerate(text[at : at + PASSAGE] for at in range(0, len(text), PASSAGE))

    return read_file(
        path, of_record, enumerate, text_field, (*CHAT_FIELDS, "text"), tables=bool(text_field)
    )


def checked(text: str) -> str:
    if b"\0" in text.encode():  # Which also refuses half a surrogate pair.
        raise ValueError("its text has a NUL, so it was probably decoded wrongly")
    return text


def read_file(
    path: Path,
    of_record: Callable[[Any], Iterable[T]],
    of_text: Callable[[Iterator[str]], Iterable[T]],
    field: str | None,
    usual_fields: Sequence[str],
    *,
    tables: bool,
) -> Iterator[T]:
    """What the first function makes of each record or, in a plain file, the second of its passages.

    Where the name does not tell, as a pipe's does not, the first bytes tell records from text.
    A table with neither the `field` nor a usual one is an error with `tables`, and otherwise text.
    """
    suffix, wanted = _format_of(path), [field] if field else usual_fields
    with OPENERS.get(path.suffix.lower(), open)(path, "rb") as stream, _unpacking(path):
        if stream.peek(3).startswith(codecs.BOM_UTF8):
            stream.read(3)
        start, lines = stream.peek(1), _decoded(path, stream, io.TextIOWrapper.readline)
        if suffix == ".parquet":
            rows = enumerate(_parquet_rows(path, stream, field), 1)
            yield from _records(path, "row", rows, of_record)
        elif suffix in JSON_LINES:
            filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
            yield from _records(path, "line", filled, lambda line: of_record(json.loads(line)))
        elif suffix == ".json" or _begins_as_json(start, suffix, field):
            values = _json_values(path, stream, "item" if start.lstrip().startswith(b"[") else "")
            yield from _records(path, "record", enumerate(values, 1), of_record)
        elif header := _header(start, suffix, wanted, tables=tables):
            yield from _records(path, "line", numbered_rows(lines, header), of_record)
        elif suffix in TABLES and tables:
            names, first = " or ".join(map(repr, wanted)), next(lines, "").strip()
            raise NotTextError(
                f"{path} needs a header with a column {names}, or another that `text_field` "
                f"names, but begins {first[:80]!r}"
            )
        else:
            yield from of_text(_decoded(path, stream, lambda text: text.read(PASSAGE)))


def _begins_as_json(start: bytes, suffix: str, field: str | None) -> bool:
    """A .txt may be about any JSON, so there it takes a field that we would read."""
    keys = (f'"{name}":'.encode() for name in ([field] if field else FIELDS))
    is_known = suffix != ".txt" or any(key in re.sub(rb'"\s+:', b'":', start) for key in keys)
    return is_known and bool(re.match(rb'\s*(\[\s*)?{\s*"', start))


def _header(start: bytes, suffix: str, wanted: Sequence[str], *, tables: bool) -> Header | None:
    """Under another name than a table's, only a first line of several single words is one."""
    header = find_header(start.decode(errors="replace"), wanted, (*FIELDS, *CHAT_EXTRAS))
    if not header or suffix in TABLES:
        return header
    is_plain = len(header.names) > 1 and all(map(str.isidentifier, header.names))
    return header if tables and is_plain and not header.line else None


def _json_values(path: Path, stream: Any, prefix: str) -> Iterator[Any]:
    values, blocks = ijson.sendable_list(), 0  # Since the last whole value.
    parser = ijson.items_coro(values, prefix, multiple_values=True, use_float=True)
    for block in iter(partial(stream.read, PASSAGE), b""):
        parser.send(block)
        if (blocks := 0 if values else blocks + 1) * PASSAGE > LARGEST_JSON_VALUE:
            limit = size_text(LARGEST_JSON_VALUE)
            raise NotTextError(f"{path} has a value of over {limit}, and is no list of records")
        yield from values
        values.clear()
    parser.close()
    yield from values


def _parquet_rows(path: Path, stream: Any, text_field: str | None) -> Iterator[dict[str, Any]]:
    from pyarrow import ArrowException, parquet  # Only here, since it takes much memory.

    try:
        file = parquet.ParquetFile(stream, buffer_size=1 << 20)
        wanted = [n for n in file.schema_arrow.names if n in (text_field, *FIELDS, *CHAT_EXTRAS)]
        for batch in file.iter_batches(64, columns=wanted or None):
            yield from batch.to_pylist()
    except ArrowException as error:
        raise ValueError(f"{path} is damaged: {error}") from error


@contextmanager
def _unpacking(path: Path) -> Iterator[None]:
    try:
        yield
    except csv.Error as error:
        raise ValueError(f"{path}, {error}") from error
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    except ijson.JSONError as error:
        raise NotTextError(f"{path} is not JSON: {str(error).splitlines()[0]}") from error


def _decoded(path: Path, stream: Any, read: Callable[[io.TextIOWrapper], str]) -> Iterator[str]:
    """As UTF-8 with LF ends. A byte that is not UTF-8 comes through as a lone surrogate."""
    line, text = 1, io.TextIOWrapper(stream, "utf-8", "surrogateescape")
    with _unpacking(path):
        for piece in iter(partial(read, text), ""):
            if bad := re.search("[\0\udc80-\udcff]", piece):
                line += piece.count("\n", 0, bad.start())
                raise NotTextError(
                    f"{path} is not UTF-8 text: line {line} has the byte {ord(bad[0]) & 255:#04x}. "
                    "If it is UTF-16 or Windows-1252, save it as UTF-8; if it is packed, unpack it"
                )
            line += piece.count("\n")
            yield piece


def _records(
    path: Path,
    unit: str,
    numbered: Iterable[tuple[int, Any]],
    of_record: Callable[[Any], Iterable[T]],
) -> Iterator[T]:
    for number, record in numbered:
        try:
            yield from of_record(record)
        except json.JSONDecodeError as error:
            cause = f"{error.msg} at column {error.colno}; each line must be one JSON object"
            raise ValueError(f"{path}, {unit} {number}: {cause}") from error
        except (ValueError, TypeError, KeyError, AttributeError, TemplateError) as error:
            kind = NotTextError if isinstance(error, NotTextError) else ValueError
            raise kind(f"{path}, {unit} {number}: {error}") from error
