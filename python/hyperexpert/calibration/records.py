"""Turns one record of a data set into a document, or into a prompt with its answer. A chat goes
through the chat template."""

import json
from contextlib import suppress
from copy import deepcopy
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]

CHAT_FIELDS = ("messages", "conversations", "conversation")
FIELDS = (*CHAT_FIELDS, "text", "instruction", "input", "output", "prompt", "completion")
PROMPT_FIELDS = (*CHAT_FIELDS, "prompt", "instruction", "text")
CHAT_EXTRAS = ("system", "tools", "documents", "chat_template_kwargs")
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


class NotTextError(ValueError):
    """A file that was never meant as text. In a folder, it is skipped."""


class Asked(NamedTuple):
    prompt: str
    answer: str | None = None
    chat: str = ""  # For a chat, all that its template is given, as JSON.


def pin_date(tokenizer: PreTrainedTokenizerBase, moment: datetime) -> bool:
    """From now on, that is the time for its chat template. Returns whether that asks for it."""
    pinned = partial(tokenizer.apply_chat_template, strftime_now=moment.strftime)
    vars(tokenizer)["apply_chat_template"] = pinned
    return "strftime_now" in str(tokenizer.chat_template)


def document_of(record: Any, tokenizer: PreTrainedTokenizerBase, field: str | None) -> str:
    """A null is an empty cell of the table that the record came from."""
    if isinstance(record, str) and not field:
        return record
    if not isinstance(record, dict):
        raise NotTextError(f"it must be a JSON object, but is {_shown(record)}")
    text, chat_fields = record.get(field or "text"), [field] if field else CHAT_FIELDS
    turns = next(filter(None, (_turns(record.get(name)) for name in chat_fields)), None)
    if turns and (tokenizer.chat_template or not isinstance(text, str)):
        return _chat([*map(_message, turns)], record, tokenizer)
    if isinstance(text, str):
        return text
    if not field and (turns := _question_and_answer(record)):
        if tokenizer.chat_template:
            return _chat(turns, record, tokenizer)
        return "\n\n".join(turn["content"] for turn in turns)
    cells = [record[name] for name in (*chat_fields, field or "text") if name in record]
    if cells and all(cell in (None, []) for cell in cells):
        return ""
    wanted = f'"{field}"' if field else '"text" or a list "messages", unless `text_field` names one'
    raise NotTextError(f"it needs a string {wanted}: {_shown(record)}")


def prompt_of(record: Any, tokenizer: PreTrainedTokenizerBase, field: str | None) -> Asked:
    """A string stays as it is."""
    if isinstance(record, str):
        return Asked(record)
    if not isinstance(record, dict):
        raise NotTextError(f"it must be a JSON object, but is {_shown(record)}")
    names = [field] if field else PROMPT_FIELDS
    answer = record.get("completion") or record.get("output") or None
    for name in names:
        if turns := _turns(value := record.get(name)):
            return _chat_prompt([*map(_message, turns + _turns(answer))], record, tokenizer)
        if isinstance(value, str) and value and (field or name not in CHAT_FIELDS):
            if not isinstance(answer, str | None):
                raise ValueError(f"its answer must be a string, but is {_shown(answer)}")
            if name != "instruction":
                return Asked(value, answer)
            turns = _question_and_answer(record | {"output": answer or ""})
            if tokenizer.chat_template:
                return _chat_prompt(turns, record, tokenizer)
            return Asked(turns[0]["content"] + "\n\n", answer)
    cells = [record[name] for name in names if name in record]
    if cells and all(cell in (None, [], "") for cell in cells):
        return Asked("")
    wanted = f'"{field}"' if field else '"prompt" or a list "messages"'
    raise NotTextError(f"it needs a string {wanted}: {_shown(record)}")


def _chat_prompt(
    turns: list[Message], record: dict[str, Any], tokenizer: PreTrainedTokenizerBase
) -> Asked:
    """A last turn of the assistant's is the answer."""
    last = turns.pop() if turns[-1]["role"] == "assistant" else None
    if not turns:
        raise ValueError("it has an answer, but no prompt")
    prompt = _chat(deepcopy(turns), record, tokenizer, to_answer=True)
    given = [turns, record.get("system") or None, _template_options(record)]
    chat = json.dumps(given, sort_keys=True, default=str)
    if not (last and (last["content"] or last.get("tool_calls"))):
        return Asked(prompt, None, chat)
    whole = _chat([*turns, last], record, tokenizer)
    answer = whole.removeprefix(prompt) if whole.startswith(prompt) else last["content"]
    return Asked(prompt, answer, chat)


def _template_options(record: dict[str, Any]) -> dict[str, Any]:
    """As OpenAI's and vLLM's requests have them. Parquet fills what a row lacks with nulls."""
    own = _parsed(record.get("chat_template_kwargs")) or {}
    if not isinstance(own, dict):
        raise ValueError(f'its "chat_template_kwargs" must be a JSON object, but is {_shown(own)}')
    found = {"tools": _parsed(record.get("tools")) or None}
    found["documents"] = _turns(record.get("documents")) or None
    return {name: value for name, value in (found | own).items() if value is not None}


def _shown(value: Any) -> str:
    return f"{json.dumps(value, default=str):.80}"


def _parsed(value: Any) -> Any:
    """Tables often keep a list or an object as a string of JSON."""
    with suppress(ValueError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _turns(value: Any) -> list[Any]:
    turns = _parsed(value)
    return turns if isinstance(turns, list) and all(isinstance(t, dict) for t in turns) else []


def _question_and_answer(record: dict[str, Any]) -> list[Message]:
    """From Alpaca's fields, or from a prompt with its completion, which may be turns already."""
    for names in (("instruction", "output"), ("prompt", "completion")):
        asked, answer = map(record.get, names)
        if isinstance(asked, str) and isinstance(answer, str):
            asked = "\n\n".join(map(str, filter(None, (asked, record.get("input")))))
            return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
        if isinstance(asked, list) and isinstance(answer, list):
            return [*map(_message, asked + answer)]
    return []


def _message(turn: Any) -> Message:
    """From OpenAI's fields or ShareGPT's. Templates compare roles exactly."""
    given = {k: v for k, v in turn.items() if v is not None} if isinstance(turn, dict) else {}
    role = given.pop("role", None) or given.pop("from", None)
    content = given.pop("content", given.pop("value", "" if given.get("tool_calls") else None))
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = "".join(part.get("text") or "" for part in content)
    if not (isinstance(role, str) and isinstance(content, str)):
        raise ValueError(f'a turn needs the strings "role" and "content": {_shown(turn)}')
    for function in (call.get("function", call) for call in given.get("tool_calls", ())):
        if "arguments" in function:  # OpenAI's are a string, and templates expect an object.
            function["arguments"] = _parsed(function["arguments"])
    role = role.strip().lower()
    return given | {"role": ROLES.get(role, role), "content": content}


def _chat(
    turns: list[Message],
    record: dict[str, Any],
    tokenizer: PreTrainedTokenizerBase,
    *,
    to_answer: bool = False,
) -> str:
    if not tokenizer.chat_template:
        raise ValueError('it is a chat, but the model has no chat template: give "text"')
    options = _template_options(record)
    options.update(tokenize=False, add_generation_prompt=to_answer)
    if isinstance(record.get("system"), str) and record["system"] and turns[0]["role"] != "system":
        turns = [{"role": "system", "content": record["system"]}, *turns]

    def rendered(messages: list[Message]) -> str:
        return str(tokenizer.apply_chat_template(messages, **options))

    # A template silently leaves out what it does not know, so see where marked turns go.
    marks = [f"\ue000{number}\ue000" for number in range(len(turns))]
    marked = rendered([turn | {"content": mark} for turn, mark in zip(turns, marks, strict=True)])
    for turn, mark in zip(turns, marks, strict=True):
        if calls := turn.get("tool_calls"):
            if not all(call.get("function", call)["name"] in marked for call in calls):
                turn["content"] += json.dumps(calls, ensure_ascii=False)
        elif mark not in marked and turn["content"]:
            raise ValueError(f"the chat template leaves out the turn of role '{turn['role']}'")
    return rendered(turns)
