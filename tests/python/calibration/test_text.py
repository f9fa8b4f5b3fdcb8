import json

import pytest
import transformers as hf
from hyperexpert.calibration.documents import read_documents, split_last_tenth
from hyperexpert.calibration.windows import token_sequences
from tiny import CONFIGS, VOCABULARY, save_teacher, tiny_model

CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]
CONFIG = CONFIGS["llama"]()


@pytest.fixture
def tokenizer(tmp_path):
    folder = save_teacher(tiny_model("llama"), tmp_path / "model")
    template = "<bos>{% for m in messages %}{{ m.role }} {{ m.content }}<eos>{% endfor %}"
    return hf.AutoTokenizer.from_pretrained(folder, eos_token="<eos>", chat_template=template)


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
        (b'{"messages": [{"from": "human"}]}', 'line 2: "messages" must list'),
        (b'{"messages": [{"role": "user", "content": ["a"]}]}', 'line 2: "messages" must list'),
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


def test_records_are_never_read_as_raw_text(tokenizer, tmp_path):
    tokenizer.chat_template = None
    for name, message in {"a.json": r"Name it \.jsonl", "a.jsonl": "no chat template"}.items():
        (tmp_path / name).write_text(json.dumps({"messages": CHAT}))
        with pytest.raises(ValueError, match=message):
            read_documents([tmp_path / name], tokenizer)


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


def test_the_last_tenth_may_begin_within_a_document():
    assert split_last_tenth(["a" * 20, "bcdefghij", "k"]) == (["a" * 20, "bcdefgh"], ["ij", "k"])
    assert split_last_tenth(["abc"]) == (["abc"], [])
