"""The teacher's own text: what it writes, the memory for that, and resuming."""

import pytest
import torch
from hyperexpert.calibration import writing
from hyperexpert.calibration.examples import Batch, Example, Prefix, batched
from hyperexpert.calibration.kv_caches import PrefixCaches, kv_bytes, shares_prefixes
from hyperexpert.calibration.sampling import UNWRITTEN, Continuations, Style
from hyperexpert.healing.divergence import _last_hidden
from hyperexpert.models.running import running
from hyperexpert.pipeline.progress import Progress
from hyperexpert.pipeline.workspace import Workspace
from tiny import CONFIGS, CONTEXT, tiny_model
from torch.testing import assert_close

SYSTEM_PROMPT = [2, 11, 6, 20, 13, 17, 4, 30, 9, 25, 12]  # Longer than the sliding windows.
ENDS = [[5, 6, 7], [9, 7, 8, 4, 4, 4, 4, 4], [8, 8, 8, 8]]


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_greedy_rows_of_any_length_are_the_likeliest_tokens_of_a_plain_pass(name):
    model, openings = tiny_model(name), [SYSTEM_PROMPT + end for end in ENDS]
    with running(model):
        ids = Continuations(model, openings, Style(CONTEXT, most=9)).write()
    likeliest = model(ids.clamp(min=0)).logits.argmax(-1).tolist()
    for row, best, opening in zip(ids, likeliest, openings, strict=True):
        assert row[row != UNWRITTEN].tolist() == opening + best[len(opening) - 1 :][:9]


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_rows_that_continue_a_prefix_get_the_logits_of_a_plain_pass(name):
    model = tiny_model(name)
    if not shares_prefixes(model):
        assert name.startswith(("lfm2", "qwen3-next", "qwen3_5"))
        return
    shared, caches = len(SYSTEM_PROMPT), PrefixCaches(model)
    batch = Batch([Example(SYSTEM_PROMPT + end, shared + 2, shared) for end in ENDS])
    with running(model):
        for own in (Prefix(SYSTEM_PROMPT), batch, batch):
            logits = model(own.ids, **caches.keywords(own)).logits
    plain = [model(torch.tensor([e.ids])).logits[0, shared + 1 : -1] for e in batch.examples]
    assert_close(logits[batch.scored], torch.cat(plain), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("ends", [([5], [6]), ([5, 6], [7, 6, 8])])
def test_a_start_that_all_openings_share_is_read_once(ends):
    model, read = tiny_model("llama"), []
    model.register_forward_pre_hook(lambda _, given: read.append(given[0].numel()))
    openings, once = [SYSTEM_PROMPT + end for end in ends], len(SYSTEM_PROMPT)
    Continuations(model, openings, Style(CONTEXT, temperatures=(1, 1))).write()
    assert sum(read) == once + 2 * (CONTEXT - 1 - once)


def test_a_row_ends_with_its_stop_token_or_text():
    model, openings = tiny_model("llama"), [[2, *end] for end in ENDS]
    free = Continuations(model, openings, Style(CONTEXT)).write()[0].tolist()
    stop = free[8]
    wanted = free[: free.index(stop, 4) + 1]
    for style in (Style(CONTEXT, stops=[stop]), Style(CONTEXT, stop_text=f"<{stop}>")):
        rows = Continuations(model, openings, style)
        row = rows.write(lambda ids: "".join(f"<{token}>" for token in ids))[0]
        assert row[row != UNWRITTEN].tolist() == wanted


def test_the_hidden_states_kept_while_writing_are_those_of_a_second_pass(tokenizer):
    model = tiny_model("llama")
    with running(model):
        writer = writing.Writer(model, tokenizer, 0, Workspace(), keep_hidden=True)
        examples = writer.plain(8 * CONTEXT)[-1] + writer.answers("a", ["b", "cd", "efg"], 5)
        assert len(examples) > 3
        for batch in batched(examples):
            kept = torch.cat([example.hidden for example in batch.examples])
            assert_close(kept, _last_hidden(PrefixCaches(model), batch), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["gemma4", "gemma4-multimodal", "gpt2", "llama"])
def test_the_size_of_keys_and_values_is_that_of_the_models_cache(name):
    model = tiny_model(name)
    cache = model(torch.tensor([[2, 5, 6, 7]]), use_cache=True).past_key_values
    assert kv_bytes(model, 4) == sum(x.keys.nbytes + x.values.nbytes for x in cache.layers)


def test_written_text_is_kept_whatever_the_memory_for_batches(tokenizer, tmp_path, monkeypatch):
    model = tiny_model("llama")
    monkeypatch.setattr(writing.Openings, "plain", lambda _: "a")  # Most would fill the context.

    def written(at_once, checkpoints=tmp_path):
        monkeypatch.setattr(writing, "MOST_SEQUENCES", at_once)
        space = Workspace(Progress(quiet=True), checkpoints=checkpoints)
        return writing.Writer(model, tokenizer, 0, space).plain(8 * CONTEXT)

    first = written(2)
    assert written(8) == first
    (tmp_path / "plain.safetensors").unlink()  # As if killed before the end.
    assert written(8) == written(8, checkpoints=None) != first


@pytest.mark.parametrize("context", [CONTEXT, 1024])
def test_a_long_system_prompt_leaves_room_for_the_chat(tokenizer, context, monkeypatch):
    template = "<bos>" + "abcde " * 43 + "{{ messages[0].content | lower }}<eos>"
    monkeypatch.setattr(tokenizer, "chat_template", template)
    model = tiny_model("llama")
    model.config.max_position_embeddings = context
    chats = writing.Writer(model, tokenizer, 0, Workspace()).chats(4 * min(context, 120))
    assert len({tuple(chat.ids) for chat in chats}) == 4
    assert min(len(chat.ids) - chat.answer for chat in chats) >= min(context, 200) // 3


def test_the_teacher_completes_half_of_the_chats_questions(tokenizer, monkeypatch):
    stems = iter(["how a", "how b", "how c"])
    monkeypatch.setattr(writing.Openings, "request", lambda _: ("heading\n", next(stems)))
    monkeypatch.setattr(writing.Openings, "question", lambda _: "what")
    writer = writing.Writer(tiny_model("llama"), tokenizer, 0, Workspace())
    monkeypatch.setattr(writer, "answers", lambda _name, questions, *_: questions)
    questions = writer.chats(6 * CONTEXT)
    assert [own[:5] for own in questions] == ["how a", "how b", "how c", "what", "what", "what"]
    assert max(map(len, questions)) > 5 and not any("\n" in own for own in questions)
