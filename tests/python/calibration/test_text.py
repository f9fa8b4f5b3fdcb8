import gzip
import json
import os
import threading
import tracemalloc

import pyarrow
import pytest
import transformers as hf
from hyperexpert.calibration import documents as reading
from hyperexpert.calibration.duplicates import without_duplicates
from hyperexpert.calibration.windows import token_sequences
from hyperexpert.healing.rounds import split_last_tenth
from pyarrow import parquet
from tiny import CONFIGS, VOCABULARY, save_teacher, tiny_model

CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]
RUSSIAN = "бжфю"
RENDERED = "<bos>user hi<eos>assistant ho<eos>"
CONFIG = CONFIGS["llama"]()


@pytest.fixture
def tokenizer(tmp_path):
    folder = save_teacher(tiny_model("llama"), tmp_path / "model")
    template = "<bos>{% for m in messages %}{{ m.role }} {{ m.content }}<eos>{% endfor %}"
    return hf.AutoTokenizer.from_pretrained(folder, eos_token="<eos>", chat_template=template)


def read_documents(paths, tokenizer, **options):
    return reading.read_text(paths, tokenizer, 0, **options).documents()


def token_windows(*arguments, **options):
    return token_sequences(*arguments, **options)[0]


def spelled(ids):
    return "".join(VOCABULARY[index] for index in ids)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_folder_gives_its_files_and_records_in_order(tokenizer, tmp_path, encoding, newline):
    records = [{"text": "one\u2028line"}, {"text": None, "messages": CHAT}, {"text": None}]
    lines = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    (tmp_path / "text/b").mkdir(parents=True)
    for name, content in {"b/c.JSONL": lines, "a.py": "x\ny", "d": "z", ".DS_Store": "\0"}.items():
        (tmp_path / "text" / name).write_text(content, encoding, newline=newline)
    chat = "<bos>user hi<eos>assistant ho<eos>"
    assert read_documents([tmp_path / "text"], tokenizer) == ["x\ny", "one\u2028line", chat, "z"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"', "line 2: Expecting"),
        (b'["a"]', "line 2: it must be a JSON object"),
        (b'{"content": "a"}', 'line 2: it needs a string "text" .*"content"'),
        (b'{"text": 1}', 'line 2: it needs a string "text"'),
        (b'{"messages": [{"from": "human"}]}', "line 2: a turn needs the strings"),
        (b'{"messages": [{"role": "user", "content": ["a"]}]}', "line 2: a turn needs the strings"),
        (rb'{"text": "\ud83d"}', "line 2: .*surrogates"),
        (rb'{"text": "a\u0000"}', "line 2: its text has a NUL"),
        (b'{"text": "caf\xe9"}', "not UTF-8 text: line 2 has the byte 0xe9"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(tokenizer, tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "a"}\n' + line)
    with pytest.raises(ValueError, match=rf"a\.jsonl.*{message}"):
        read_documents([tmp_path / "a.jsonl"], tokenizer)


def test_a_role_may_have_capitals_and_spaces(tokenizer, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"messages": [{"role": " User ", "content": "Hi"}]}')
    assert read_documents([tmp_path / "a.jsonl"], tokenizer) == ["<bos>user Hi<eos>"]


def test_a_chat_needs_a_template(tokenizer, tmp_path):
    tokenizer.chat_template = None
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": CHAT}))
    with pytest.raises(ValueError, match="no chat template"):
        read_documents([tmp_path / "a.jsonl"], tokenizer)


def as_lines(records):
    return "\n".join(map(json.dumps, records)).encode()


def through_a_pipe(path, records):
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=[as_lines(records)]).start()


FORMATS = {
    "a.parquet": lambda path, rows: parquet.write_table(pyarrow.Table.from_pylist(rows), path),
    "array.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1), "utf-8-sig"),
    "lines.json": lambda path, rows: path.write_bytes(as_lines(rows)),
    "a.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(as_lines(rows))),
    "a.jsonl.00": lambda path, rows: path.write_bytes(as_lines(rows)),
    "63": through_a_pipe,
}
SHAPES = {
    "text": {"text": RENDERED, "id": 1},
    "messages": {"messages": CHAT},
    "parts": {
        "messages": [t | {"content": [{"type": "text", "text": t["content"]}]} for t in CHAT]
    },
    "sharegpt": {
        "conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "ho"}]
    },
    "as a string": {"messages": json.dumps(CHAT)},
    "other meanings": {"conversation": "id-17", "messages": ["a"], "text": RENDERED},
    "completion": {"prompt": CHAT[:1], "completion": CHAT[1:]},
    "alpaca": {"instruction": "hi", "input": "", "output": "ho"},
    "field": {"body": RENDERED, "text": "not this"},
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_of_each_kind_of_record_gives_the_same(tokenizer, tmp_path, name, shape):
    FORMATS[name](tmp_path / name, [SHAPES[shape]] * 2)
    field = "body" if shape == "field" else None
    assert read_documents([tmp_path / name], tokenizer, text_field=field) == [RENDERED] * 2


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.gz", "array.json"])
def test_half_a_file_is_refused_by_name(tokenizer, tmp_path, name):
    FORMATS[name](path := tmp_path / name, [{"text": str(number)} for number in range(99)])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"{name} is (damaged|not JSON)"):
        read_documents([path], tokenizer)


def test_a_column_of_a_table_and_an_array_of_strings_are_documents(tokenizer, tmp_path):
    (tmp_path / "a.csv").write_text('id,body\n1,"a,\nb"\n2,c\n', "utf-8-sig", newline="\r\n")
    assert read_documents([tmp_path / "a.csv"], tokenizer, text_field="body") == ["a,\nb", "c"]
    (tmp_path / "b.csv").write_text("ID;Text\n1;a, b\n")
    assert read_documents([tmp_path / "b.csv"], tokenizer) == ["a, b"]
    (tmp_path / "a.json").write_text('["a", "b"]')
    assert read_documents([tmp_path / "a.json"], tokenizer) == ["a", "b"]


def test_a_huge_json_object_is_not_parsed_whole(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "LARGEST_JSON_VALUE", 50_000)
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"text": "a"}] * 10_000}))
    with pytest.raises(ValueError, match="is no list of records"):
        read_documents([tmp_path / "a.json"], tokenizer)


def test_a_tool_calls_arguments_reach_the_template_as_an_object(tokenizer, tmp_path):
    first = "{% set f = messages[0].tool_calls[0].function %}"
    tokenizer.chat_template = first + "{{ f.name }} {{ f.arguments.a }}"
    calls = [{"function": {"name": "add", "arguments": '{"a": 1}'}}]
    record = {"messages": [{"role": "assistant", "content": None, "tool_calls": calls}]}
    (tmp_path / "a.jsonl").write_bytes(as_lines([record]))
    assert read_documents([tmp_path], tokenizer) == ["add 1"]


def test_no_turn_vanishes(tokenizer, tmp_path):
    known = "{% for m in messages if m.role in ['user', 'assistant'] %}"
    tokenizer.chat_template = known + "{{ m.content + '|' }}{% endfor %}"
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add"}}]}
    (tmp_path / "a.jsonl").write_bytes(as_lines([{"messages": [CHAT[0], call]}]))
    assert read_documents([tmp_path], tokenizer) == ['hi|[{"function": {"name": "add"}}]|']
    (tmp_path / "a.jsonl").write_bytes(as_lines([{"messages": [{"role": "tool", "content": "3"}]}]))
    with pytest.raises(ValueError, match=r"line 1: .* leaves out the turn of role 'tool'"):
        read_documents([tmp_path], tokenizer)


def test_a_source_tree_is_read_once_without_what_is_not_text(tokenizer, tmp_path):
    (tree := tmp_path / "tree").mkdir()
    files = {"a.png": b"\x89PNG\0", "b.py": b"pass", "c.bin": b"a" * 99_000 + b"\0"}
    for name, content in (
        files
        | {"package.json": b'{"name": "a"}', "menu.json": b'[{"text": "OK"}, {}]', "z.bz2": b"z"}
    ).items():
        (tree / name).write_bytes(content)
    for name, target in {"root": ".", "again": tree, "broken": "nowhere"}.items():
        (tree / name).symlink_to(target)
    said = []
    assert read_documents([tree], tokenizer, say=said.append) == ["pass"]
    assert len(said) == 1 and "skipped 6 files" in said[0] and "a.png" in said[0]
    with pytest.raises(ValueError, match=r'package\.json, record 1: it needs a string "text"'):
        read_documents([tree / "package.json"], tokenizer)


def test_memory_does_not_grow_with_text_that_is_not_used(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "LEAST_SAMPLE", 100_000)
    (tmp_path / "a.txt").write_text("".join(letter * 2_000_000 for letter in RUSSIAN), "utf-8")
    tracemalloc.start()
    text = reading.read_text([tmp_path / "a.txt"], tokenizer, 30_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000 and text.characters == 8_000_000
    assert set("".join(text.documents())) == set(RUSSIAN)
    (first,) = reading.read_text([tmp_path / "a.txt"], tokenizer, 0, from_start=True).documents()
    assert set(first) == {RUSSIAN[0]} and 100_000 <= len(first) < 120_000


def test_a_document_loses_its_repeats_but_not_what_it_shares_with_others():
    prompt, own = ("".join(map(chr, range(first, first + 700))) for first in (1000, 2000))
    found = without_duplicates([own * 50 + "end", prompt + "a", prompt + "b", prompt + "a"])
    assert found == [own + "end", prompt + "a", prompt + "b"]


def test_documents_are_parted_by_one_eos_and_windows_start_with_one_bos(tokenizer):
    windows, last = token_sequences(["<bos>ab<eos>", "cd", "efg"], tokenizer, CONFIG, 5)
    assert list(map(spelled, [*windows, last])) == ["<bos>ab<eos>c", "<bos>d<eos>ef", "<bos>g"]


@pytest.mark.parametrize("run", [12, 4000], ids=["tokenized whole", "sampled"])
def test_spread_windows_cover_the_text(tokenizer, run):
    documents = ["a" * run + "b" * run + "c" * run + "d" * run]
    assert spelled(token_windows(documents, tokenizer, CONFIG, 5, 20)[1]) == "<bos>aaaa"
    windows = token_windows(documents, tokenizer, CONFIG, 5, 20, spread=True)
    assert list(map(spelled, windows)) == [f"<bos>{letter * 4}" for letter in "abcd"]


def test_a_large_corpus_is_not_all_tokenized(tokenizer, monkeypatch):
    lengths, encode = [], tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda t, **k: lengths.append(len(t)) or encode(t, **k)
    )
    assert len(token_windows(["ab " * 100_000] * 3, tokenizer, CONFIG, 8, 80, spread=True)) == 10
    assert sum(lengths) < 10_000
    token_windows(["ab " * 100_000], tokenizer, CONFIG, 8)
    assert max(lengths) < 70_000


def test_the_last_tenth_may_begin_within_a_document():
    assert split_last_tenth(["a" * 20, "bcdefghij", "k"]) == (["a" * 20, "bcdefgh"], ["ij", "k"])
    assert split_last_tenth(["abc"]) == (["abc"], [])
