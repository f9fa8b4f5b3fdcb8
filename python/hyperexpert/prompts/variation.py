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

import torch
from torch import Tensor
from torch.nn import functional

from ..calibration.examples import Example
from ..calibration.openings import pieces_of
from ..calibration.writing import Writer

# A token is swapped only for one of its own shape.
SHAPES = re.compile(r" ?(?:([A-Z][a-z]+)|([a-z]+)|([A-Z]+)|(\d+)|([^\W\d_]+))")
TEMPLATE_SHARE = 0.5  # A token that more of the prompts or answers have belongs to the job itself.
COPIED_RATE, OTHER_RATE = 0.6, 0.15  # The most that are swapped, of the tokens of each kind.
NEIGHBOURS = 1024


class Variation:
    def __init__(self, writer: Writer, sample: Sequence[Example]) -> None:
        self.embedding = writer.model.get_input_embeddings().get_parameter("weight").detach()
        self.neighbours, self.directions = dict[int, Tensor](), dict[object, Tensor]()
        prompts = Counter(t for e in sample for t in set(e.ids[e.shared : e.answer]))
        answers = Counter(t for e in sample for t in set(e.ids[e.answer :]))
        fixed = {
            t for t, count in (prompts | answers).items() if count > TEMPLATE_SHARE * len(sample)
        }
        fixed |= {*writer.tokenizer.all_special_ids}
        self.shapes, self.alike = dict[int, object](), defaultdict[object, list[int]](list)
        for token, piece in enumerate(pieces_of(writer.tokenizer)[: len(self.embedding)]):
            if token not in fixed and (match := SHAPES.fullmatch(piece)):
                self.shapes[token] = piece[0] == " ", match.lastindex
                self.alike[self.shapes[token]].append(token)

    def varied(self, examples: Sequence[Example], pick: random.Random) -> list[Example]:
        """Some change much and some hardly at all."""
        return [self._varied(example, pick.random(), pick) for example in examples]

    def _varied(self, example: Example, strength: float, pick: random.Random) -> Example:
        prefix, own = example.ids[: example.shared], example.ids[example.shared :]
        answer, swaps = set(example.ids[example.answer :]), {}
        for token in dict.fromkeys(example.ids[example.shared : example.answer]):
            rate = COPIED_RATE if token in answer else OTHER_RATE
            if token in self.shapes and pick.random() < strength * rate:
                # A rank is as likely in 1 to 10 as in 100 to 1,000.
                nearest = self._nearest(token)
                swaps[token] = int(nearest[int(len(nearest) ** pick.random()) % len(nearest)])
        return replace(example, ids=prefix + [swaps.get(token, token) for token in own])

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
