"""Replaces blocks in order. Each student reads what the shrunk layers before it really give, and
aims at the teacher's own Y, so it also undoes what it can of their errors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from math import ceil

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .activations import Pairs, Store, start_pairs
from .block import Block
from .check import EndOfPass
from .corpus import Corpus, count_tokens
from .families import decoder_layers, family_of
from .kernels import blocks_on_engine, on_engine
from .layers import block_replaced, layer_of
from .measures import Agreement, compare_walks
from .progress import Progress
from .ranks import ALONE, Team
from .residence import resident, set_aside
from .running import cast_parameters
from .walk import Walk, start_walk
from .weights import read_block

# make_student(layer, capture, on_step) calls capture() only if it has no student from an earlier
# run, and on_step(done, all) as it goes.
MakeStudent = Callable[[int, Callable[[], Pairs], Callable[[int, int], object]], Block]

SHARE_OF_WALKING = 0.2  # Of a fitted layer's time, for the progress bar.


@dataclass(frozen=True)
class Fitted:
    students: dict[int, nn.Module]  # In the model's dtype. The model itself is unchanged.
    held_out: Agreement


@torch.no_grad()
def fit_in_order(
    model: PreTrainedModel,
    corpus: Corpus,
    layers: Sequence[int],
    make_student: MakeStudent,
    store: Store,
    progress: Progress,
    team: Team = ALONE,
    *,
    in_order: bool = True,
) -> Fitted:
    """Without `in_order`, each student reads the teacher's X. Only the first of the team gets the
    pairs, which are those that it would make alone."""
    if len(corpus.training) < team.count:
        raise ValueError(
            f"{len(corpus.training)} batches of text are too few for {team.count} processes: "
            "give more `tokens`"
        )
    depth, width = len(decoder_layers(model)), model.config.get_text_config().hidden_size
    rows = count_tokens(corpus.training) if team.is_first else 0
    own, students = corpus.training[team.share], dict[int, nn.Module]()
    work = len(layers) + SHARE_OF_WALKING * (max(layers, default=-1) + 1 - len(layers))
    with ExitStack() as stack, progress.stage("fitting", work) as advance:
        pairs = start_pairs(rows, width, store, stack, model.device)
        start = partial(start_walk, model, store=store, stack=stack)
        checks = start(corpus.held_out), start(corpus.held_out)
        teacher = start(own)
        shrunk = _ShrunkStream(start(own)) if in_order and len(layers) > 1 else None

        def pair(index: int, number: int) -> tuple[Tensor, Tensor]:
            x, y = teacher.step_tapped(index, number)
            x = shrunk.block_input(number) if shrunk and students else x
            return (x, y) if team.count == 1 else (x.cpu(), y.cpu())

        def capture(index: int, stepped: list[Walk]) -> Pairs:
            with progress.timing("running layers"), blocks_on_engine(model, [index]):
                pairs.rewind()
                for number in range(ceil(len(corpus.training) / team.count)):
                    made = pair(index, number) if number < len(own) else None
                    for x, y in filter(None, team.to_first(made)):
                        pairs.add(x, y)
                stepped.append(teacher)
            advance(SHARE_OF_WALKING)
            return pairs

        for index in range(depth):
            with resident(model, index):
                with progress.timing("running layers"):
                    ends_at_y = _step_and_see(checks[0], index)
                if shrunk:
                    shrunk.enter(index, ends_at_y=ends_at_y)
                stepped: list[Walk] = []
                student, on_step = None, partial(_advance_by_step, advance)
                if index in layers:
                    student = make_student(index, partial(capture, index, stepped), on_step)
                    cast_parameters(student.to(model.device), model.dtype)
                    students[index] = student
                with progress.timing("running layers"), ExitStack() as replaced:
                    onward = index < max(layers, default=-1)
                    if onward and not stepped:
                        with blocks_on_engine(model, [index]):
                            teacher.step_all(index)
                        advance(1 if student else SHARE_OF_WALKING)
                    if student:
                        replaced.enter_context(block_replaced(model, index, student))
                    checks[1].step_all(index)
                    if onward and shrunk:
                        shrunk.leave(teacher, has_drifted=bool(students))
                if student:
                    set_aside(model, student)
        return Fitted(students, team.from_first(lambda: compare_walks(*checks)))


def _advance_by_step(advance: Callable[[float], object], _step: int, steps: int) -> None:
    advance((1 - SHARE_OF_WALKING) / steps)


def _step_and_see(walk: Walk, index: int) -> bool:
    """Whether the layer's output is its block's Y."""
    _, y = walk.step_tapped(index, 0)
    for number in range(1, len(walk.batches)):
        walk.step(index, number)
    return bool((walk.hidden[0].to(y) - y).norm() <= 1e-6 * y.norm())


class _ShrunkStream:
    """The shrunk model's hidden states. In a layer that ends with its block, they wait at X for the
    student, so that attention runs once."""

    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self.enter(0, ends_at_y=False)

    def enter(self, index: int, *, ends_at_y: bool) -> None:
        self.index, self.ends_at_y, self.waiting = index, ends_at_y, set[int]()

    def block_input(self, number: int) -> Tensor:
        """Runs the layer only as far as X."""
        model, seen = self.walk.model, []
        if number in self.waiting:
            return self.walk.hidden[number].to(model.device)

        def stop(_module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            seen.append(arguments[0])
            raise EndOfPass

        first = layer_of(model, self.index).get_submodule(family_of(model.config).first)
        with first.register_forward_pre_hook(stop), suppress(EndOfPass):
            self.walk.output(self.index, number)
        if self.ends_at_y:
            self.walk.hidden[number] = seen[0]
            self.waiting.add(number)
        return seen[0]

    def leave(self, teacher: Walk, *, has_drifted: bool) -> None:
        """Once the student, if there is one, is in the model."""
        walk, numbers = self.walk, range(len(self.walk.batches))
        # A layer may leave keys and values for later ones among its arguments, and then has to run.
        shares = any(isinstance(value, Mapping) for value in walk.calls[0][self.index][1].values())
        if not (has_drifted or shares):
            for number in numbers:
                walk.hidden[number] = teacher.hidden[number]
        elif self.ends_at_y:
            change = on_engine(read_block(walk.model, self.index))
            for number in numbers:
                x = self.block_input(number)
                walk.hidden[number] = x + change(x)
        else:
            walk.step_all(self.index)
