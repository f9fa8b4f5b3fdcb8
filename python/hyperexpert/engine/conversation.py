"""A conversation with the engine's decoder, through transformers' tokenizer and chat template."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from .. import _engine


class TooLongError(ValueError):
    """A turn that leaves no room for an answer. The conversation is as it was before."""


@dataclass(frozen=True)
class Sampling:
    answer_tokens: int
    temperature: float  # 0 takes the likeliest token.
    top_k: int  # 0 is no limit.
    top_p: float


class Conversation:
    """With no chat template, each turn is a text of its own to continue, after the `start` ids."""

    def __init__(
        self,
        decoder: "_engine.Decoder",
        tokenizer: PreTrainedTokenizerBase,
        sampling: Sampling,
        start: Sequence[int] = (),
        system: str | None = None,
        say: Callable[[str], object] = lambda _line: None,
    ) -> None:
        self.decoder, self.tokenizer, self.sampling = decoder, tokenizer, sampling
        self.start, self.say = list(start), say
        self.opening = [{"role": "system", "content": system}] if system else []
        self.turns: list[dict[str, str]] = []
        self.ends = {*decoder.end_ids, tokenizer.eos_token_id}

    def answer(self, question: str, write: Callable[[str], bool]) -> None:
        """Gives `write` each new piece of the answer's text, until that returns false."""
        turns, prompt = self._fitted([*self.turns, {"role": "user", "content": question}])
        own = self.sampling
        most = min(own.answer_tokens, self.decoder.context - len(prompt))
        ids, written = list[int](), 0

        def on_token(token: int) -> bool:
            nonlocal written
            if token in self.ends:
                return False
            ids.append(token)
            whole = self._text(ids).rstrip("\ufffd")  # A character may span several tokens.
            piece, written = whole[written:], max(written, len(whole))
            return write(piece)

        self.decoder.generate(prompt, most, own.temperature, own.top_k, own.top_p, on_token)
        write(self._text(ids)[written:] + "\n")
        if len(ids) == most:
            cause = "the model's context" if most < own.answer_tokens else "--answer-tokens"
            self.say(f"the answer was cut off at {most} tokens, by {cause}")
        if self.tokenizer.chat_template:
            self.turns = [*turns, {"role": "assistant", "content": self._text(ids)}]

    def _text(self, ids: list[int]) -> str:
        return str(
            self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def _prompt(self, turns: list[dict[str, str]]) -> list[int]:
        text, start = turns[-1]["content"], self.start
        if self.tokenizer.chat_template:
            render = self.tokenizer.apply_chat_template
            text, start = (
                str(render(self.opening + turns, add_generation_prompt=True, tokenize=False)),
                [],
            )
        return [*start, *self.tokenizer.encode(text, add_special_tokens=False, verbose=False)]

    def _fitted(self, turns: list[dict[str, str]]) -> tuple[list[dict[str, str]], list[int]]:
        """The latest turns that leave room for an answer in the model's context, and their ids."""
        context, count = self.decoder.context, len(turns)
        room = min(self.sampling.answer_tokens, context // 4)
        while len(prompt := self._prompt(turns)) + room > context and len(turns) > 1:
            turns = turns[2:]
        if len(prompt) >= context:
            raise TooLongError(
                f"the turn has {len(prompt):,} tokens, which leaves no room for an answer in the "
                f"model's context of {context:,}"
            )
        if len(turns) < count:
            self.say(
                f"the context is full, so the model forgets the {count - len(turns)} oldest turns"
            )
        return turns, prompt
