"""Makes new examples of a job by swapping words for others that the teacher holds to be alike.

A few hundred records have few of a language's names and words. A student that has seen only those
cannot copy or judge any other. The teacher's predictions are a target for any text, so a varied
example needs no new answer: a word that the answer copies is swapped there too.
"""

import random
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..calibration.examples import Example
from ..calibration.openings import pieces_of
from ..calibration.windows import tokenize
from ..calibration.writing import Writer

# A token is swapped only for one of its own shape.
SHAPES = re.compile(r" ?(?:([A-Z][a-z]+)|([a-z]+)|([A-Z]+)|(\d+)|([^\W\d_]+))")
WORD = re.compile(r"[^\W_]+")
TEMPLATE_SHARE = 0.5  # A token that more of the prompts or answers have belongs to the job itself.
COPIED_RATE = 0.8  # The share that is swapped, of the tokens in words that the answer copies.
MOST_OTHER_RATE = 0.15  # Of the others. Each example has a rate of its own, from 0 to this.
NEIGHBOURS = 1024


class Variation:
    def __init__(self, writer: Writer, sample: Sequence[Example]) -> None:
        self.writer, self.pieces = writer, pieces_of(writer.tokenizer)
        self.embedding = writer.model.get_input_embeddings().get_parameter("weight").detach()
        self.neighbours, self.directions = dict[int, Tensor](), dict[object, Tensor]()
        prompts = Counter(t for e in sample for t in set(e.ids[e.shared : e.answer]))
        answers = Counter(t for e in sample for t in set(e.ids[e.answer :]))
        fixed = {
            t for t, count in (prompts | answers).items() if count > TEMPLATE_SHARE * len(sample)
        }
        fixed |= {*writer.tokenizer.all_special_ids}
        words = Counter(w for e in sample for w in set(self._words(e.ids[e.answer :])))
        self.template = {w for w, count in words.items() if count > TEMPLATE_SHARE * len(sample)}
        self.shapes, self.alike = dict[int, object](), defaultdict[object, list[int]](list)
        for token, piece in enumerate(self.pieces[: len(self.embedding)]):
            if token not in fixed and (match := SHAPES.fullmatch(piece)):
                self.shapes[token] = piece[0] == " ", match.lastindex
                self.alike[self.shapes[token]].append(token)

    def varied(self, examples: Sequence[Example], pick: random.Random) -> list[Example]:
        return [self._varied(example, pick) for example in examples]

    def _varied(self, example: Example, pick: random.Random) -> Example:
        prompt, answer = example.ids[example.shared : example.answer], example.ids[example.answer :]
        words, answered = self._words(prompt), set(self._words(answer)) - self.template
        copied = "".join(f" {word}" for word in words if word in answered)
        other_rate, swaps = pick.random() * MOST_OTHER_RATE, {}
        for token in filter(self.shapes.__contains__, dict.fromkeys(prompt)):
            if pick.random() < (COPIED_RATE if self.pieces[token] in copied else other_rate):
                # A rank is as likely in 1 to 10 as in 100 to 1,000.
                nearest = self._nearest(token)
                swaps[token] = int(nearest[int(len(nearest) ** pick.random()) % len(nearest)])
        prompt = [swaps.get(token, token) for token in prompt]
        pairs = zip(words, self._words(prompt), strict=False)
        changes = {old: new for old, new in pairs if old in answered}
        # As text, because a word that is one token after a space may be several after a quote.
        before = example.ids[example.answer - 1]
        if self._rewritten(before, answer, {}) == answer:
            answer = self._rewritten(before, answer, changes) or answer
        else:  # Its tokens are not those of its text.
            answer = [swaps.get(token, token) for token in answer]
        return replace(example, ids=example.ids[: example.shared] + prompt + answer)

    def _words(self, ids: Sequence[int]) -> list[str]:
        return WORD.findall(self.writer.decode(ids))

    def _rewritten(self, before: int, answer: list[int], changes: dict[str, str]) -> list[int]:
        """The token `before` goes along, since some tokenizers treat a text's beginning apart."""
        lead, text = self.writer.decode([before]), self.writer.decode([before, *answer])
        text = WORD.sub(lambda word: changes.get(word[0], word[0]), text.removeprefix(lead))
        encode = partial(tokenize, self.writer.tokenizer)
        return encode(lead + text)[len(encode(lead)) :]

    def _nearest(self, token: int) -> Tensor:
        """Tokens of its shape, by the angle between their embeddings. The first is itself."""
        if token not in self.neighbours:
            shape = self.shapes[token]
            if shape not in self.directions:
                rows = self.embedding[self.alike[shape]].float()
                self.directions[shape] = functional.normalize(rows - rows.mean(0))
            tokens, directions = self.alike[shape], self.directions[shape]
            likeness = directions @ directions[bisect_left(tokens, token)]
            ranks = likeness.topk(min(NEIGHBOURS, len(tokens))).indices.cpu()
            self.neighbours[token] = torch.tensor(tokens, dtype=torch.int32)[ranks]
        return self.neighbours[token]
