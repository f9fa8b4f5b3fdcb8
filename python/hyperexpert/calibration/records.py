"""Turns one record of a data set into a document, through the chat template if it is a chat."""

import json
from typing import Any

from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]

CHAT_FIELDS = ("messages", "conversations", "conversation")
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


class NotTextError(ValueError):
    """A file that was never meant as text. In a folder, it is skipped."""


def document_of(record: Any, tokenizer: PreTrainedTokenizerBase, field: str | None) -> str:
    """A null is an empty cell of the table that the record came from."""
    if not isinstance(record, dict):
        raise NotTextError(f"it must be a JSON object, but is {_shown(record)}")
    names = [field] if field else [*CHAT_FIELDS, "text"]
    value = next((record[name] for name in names if record.get(name) is not None), None)
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return _chat([*map(_message, value)], record, tokenizer) if value else ""
    if not field and (pair := _question_and_answer(record)):
        turns = [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
        return _chat(turns, record, tokenizer) if tokenizer.chat_template else "\n\n".join(pair)
    if value is None and any(name in record for name in names):
        return ""
    wanted = f'"{field}"' if field else '"text" or a list "messages", unless `text_field` names one'
    raise NotTextError(f"it needs a string {wanted}: {_shown(record)}")


def _shown(value: Any) -> str:
    return f"{json.dumps(value, default=str):.80}"


def _question_and_answer(record: dict[str, Any]) -> tuple[str, str] | None:
    """Alpaca's fields, or a prompt with its completion."""
    for asked, answered in (("instruction", "output"), ("prompt", "completion")):
        if isinstance(record.get(asked), str) and isinstance(record.get(answered), str):
            parts = filter(None, (record[asked], record.get("input")))
            return "\n\n".join(map(str, parts)), record[answered]
    return None


def _message(turn: Any) -> Message:
    """From OpenAI's fields or ShareGPT's. Templates compare roles exactly."""
    given = {k: v for k, v in turn.items() if v is not None} if isinstance(turn, dict) else {}
    role = given.pop("role", None) or given.pop("from", None)
    content = given.pop("content", given.pop("value", "" if given.get("tool_calls") else None))
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = "".join(part.get("text") or "" for part in content)
    if not (isinstance(role, str) and isinstance(content, str)):
        raise ValueError(f'a turn needs the strings "role" and "content": {_shown(turn)}')
    role = role.strip().lower()
    return given | {"role": ROLES.get(role, role), "content": content}


def _chat(turns: list[Message], record: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> str:
    if not tokenizer.chat_template:
        raise ValueError('it is a chat, but the model has no chat template: give "text"')
    tools = record.get("tools") or None
    tools = json.loads(tools) if isinstance(tools, str) else tools
    if isinstance(record.get("system"), str) and record["system"] and turns[0]["role"] != "system":
        turns = [{"role": "system", "content": record["system"]}, *turns]

    def rendered(messages: list[Message]) -> str:
        return str(tokenizer.apply_chat_template(messages, tools=tools, tokenize=False))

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
