"""A job's prompts, from files as people have them."""

import csv
import gzip
import json

import pyarrow
import pytest
import transformers as hf
from commands import TEMPLATE
from hyperexpert.prompts import reading
from pyarrow import parquet
from tiny import CONFIGS, VOCABULARY, save_teacher, tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["ab", "cd e", "fgh", "i", "jk", "lmn", "op", "qrs", "tu", "vw"]
ROWS = [{"prompt": word, "id": number} for number, word in enumerate(WORDS)]
ASKED = [{"role": "user", "content": "hi"}]
ANSWERED = [{"role": "assistant", "content": "ho"}]
CHAT = "<bos>user\nhi<eos><bos>assistant\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = save_teacher(tiny_model("llama"), tmp_path_factory.mktemp("model"))
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, eos_token="<eos>", chat_template=TEMPLATE)
    return lambda path, **options: reading.read_prompts(
        [path], tokenizer, CONFIGS["llama"](), **options
    )


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def spelled(ids):
    return ids and "".join(VOCABULARY[index] for index in ids)


def as_table(path):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.DictWriter(file, ["id", "prompt"])
        table.writeheader()
        table.writerows(ROWS)


def as_folder(path):
    path.mkdir()
    (path / "picture.png").write_bytes(b"\x89PNG\0")
    for number, word in enumerate(WORDS):
        (path / f"{number}.txt").write_text(word)


FORMATS = {
    "reversed and doubled.jsonl": lambda path: path.write_text(lines(ROWS[::-1] * 2)),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(lines(ROWS).encode())),
    "strings.json": lambda path: path.write_text(json.dumps(WORDS), "utf-8-sig"),
    "a.parquet": lambda path: parquet.write_table(pyarrow.Table.from_pylist(ROWS), path),
    "a.csv": as_table,
    "a.txt": lambda path: path.write_text("\n\n".join(WORDS), "utf-8-sig", newline="\r\n"),
    "folder": as_folder,
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_prompts_and_holds_out_the_same(name, read, tmp_path):
    (tmp_path / "clean.jsonl").write_text(lines(ROWS))
    FORMATS[name](tmp_path / name)
    found = read(tmp_path / name)
    assert found == read(tmp_path / "clean.jsonl")
    assert sorted(spelled(p.ids) for part in found.split() for p in part) == [
        f"<bos>{w}" for w in WORDS
    ]


@pytest.mark.parametrize(
    ("record", "prompt", "answer"),
    [
        ({"messages": ASKED}, CHAT, None),
        ({"messages": ASKED + ANSWERED}, CHAT, "ho<eos>"),
        ({"messages": [*ASKED, {"role": "assistant", "content": ""}]}, CHAT, None),
        ({"prompt": ASKED, "completion": ANSWERED}, CHAT, "ho<eos>"),
        ({"conversations": [{"from": "human", "value": "hi"}], "prompt": "no"}, CHAT, None),
        ({"instruction": "hi", "input": ""}, CHAT, None),
        ({"prompt": "hi", "completion": None}, "<bos>hi", None),
        ({"prompt": "hi", "completion": " ho"}, "<bos>hi", " ho"),
    ],
)
def test_a_record_gives_its_prompt_and_any_answer(record, prompt, answer, read, tmp_path):
    (tmp_path / "a.jsonl").write_text(lines([record]))
    (found,) = read(tmp_path / "a.jsonl").distinct
    assert (spelled(found.ids), spelled(found.answer)) == (prompt, answer)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS[:3] * 9, "there are 3 different ones, and at least 8"),
        ([*ROWS, {"prompt": "a" * 40}], "line 11: a prompt has 41 tokens.*context of 32"),
        ([*ROWS, {"question": "a"}], 'line 11: it needs a string "prompt"'),
        ([{"messages": ANSWERED}], "line 1: it has an answer, but no prompt"),
        ([{"prompt": "a", "completion": 1}], "line 1: its answer must be a string"),
        ([{"prompt": " "}], "there are no prompts"),
    ],
)
def test_what_cannot_be_used_is_refused_with_the_numbers(rows, message, read, tmp_path):
    (tmp_path / "a.jsonl").write_text(lines(rows))
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.jsonl").split()


def test_a_large_file_gives_one_sample_in_any_order(read, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MOST_PROMPTS", 3)
    for name, rows in {"a.jsonl": ROWS, "b.jsonl": ROWS[::-1]}.items():
        (tmp_path / name).write_text(lines(rows))
    assert read(tmp_path / "a.jsonl") == read(tmp_path / "b.jsonl")
    assert len(read(tmp_path / "a.jsonl").distinct) == 3


SAID = ["Review: Good, but slow.", 'He said "no"; twice', "two\nlines"]
QUOTED = ['"Review: Good, but slow."', '"He said ""no""; twice"', '"two\nlines"']
TABLES = {
    "typed.csv": "prompt\n{plain[0]}\n{plain[1]}\n{2}\n",
    "semicolons.csv": "id;prompt\n1;{plain[0]}\n2;{1}\n3;{2}\n",
    "capitals.csv": "ID,Prompt\n1,{0}\n2,{1}\n3,{2}\n",
    "spaces.csv": "id, prompt\n1, {0}\n2, {1}\n3, {2}\n",
    "title.csv": "sep=,\nOur prompts,,\n\nid,prompt,\n1,{0},\n,,\nid,prompt,\n2,{1},\n3,{2},\n",
    "tabs.txt": "id\tprompt\n1\t{plain[0]}\n2\t{1}\n3\t{2}\n",
    "a.csv.txt": "prompt\n{0}\n{1}\n{2}\n",
}


@pytest.mark.parametrize("name", [*TABLES, "d.jsonl.txt", "d.txt"])
def test_a_table_or_records_as_people_save_them_give_the_clean_prompts(name, read, tmp_path):
    clean = lines({"prompt": prompt} for prompt in SAID)
    (tmp_path / "clean.jsonl").write_text(clean)
    (tmp_path / name).write_text(
        TABLES[name].format(*QUOTED, plain=SAID) if name in TABLES else clean
    )
    assert read(tmp_path / name).digest == read(tmp_path / "clean.jsonl").digest


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("id,prompt\n1,a\n2,Good, but slow\n", "line 3: it has 3 cells, and the header 2"),
        ('prompt\n"a\nb\nc\n', "line 2: unexpected end of data"),
        ("id,kind,body\n1,text,a\n2,text,b\n", "needs a header"),
        ("prompt,Prompt\na,b\n", "two columns named 'prompt'"),
        ("id,question\n1,a\n", "needs a header with a column .*'prompt'.* begins 'id,question'"),
    ],
)
def test_an_ambiguous_table_is_refused_by_its_line(table, message, read, tmp_path):
    (tmp_path / "a.csv").write_text(table)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.csv")


@pytest.fixture
def spacing():
    """Like Llama 2's, it puts a space and BOS before a text. Its template has no BOS."""
    letters = ["<bos>", "<unk>", "\N{LOWER ONE EIGHTH BLOCK}", *"abcdefghijklmnopqrstuvwxyz:\n"]
    own = Tokenizer(models.BPE({c: i for i, c in enumerate(letters)}, [], unk_token="<unk>"))
    own.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    own.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 0)])
    template = (
        "{% for m in messages %}{{ m.content }}{% if m.role == 'user' %}"
        "{{ ':' if enable_thinking is not false else ':no:' }}{% endif %}{% endfor %}"
    )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=own, bos_token="<bos>", chat_template=template
    )


@pytest.mark.parametrize("options", [{}, {"enable_thinking": False}])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_chat_has_the_ids_of_apply_chat_template(spacing, options, name, tmp_path):
    rows = [{"messages": ASKED + ANSWERED, "chat_template_kwargs": options or None}]
    (tmp_path / "a.jsonl").write_text(lines(rows))
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    (found,) = reading.read_prompts([tmp_path / name], spacing, CONFIGS["llama"]()).distinct
    sent = spacing.apply_chat_template(ASKED, add_generation_prompt=True, **options)["input_ids"]
    whole = spacing.apply_chat_template(ASKED + ANSWERED, **options)["input_ids"]
    assert (found.ids, found.ids + found.answer) == (sent, whole)


def test_a_completion_has_the_ids_that_follow_its_prompt(spacing, tmp_path):
    (tmp_path / "a.jsonl").write_text(lines([{"prompt": "hi:", "completion": "ho"}]))
    (found,) = reading.read_prompts([tmp_path / "a.jsonl"], spacing, CONFIGS["llama"]()).distinct
    assert found.ids + found.answer == spacing.encode("hi:ho")
