"""Replaces blocks in order. Each student reads what the shrunk layers before it really give, and
aims at the teacher's own Y, so it also undoes what it can of their errors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from . import _engine
from .activations import Pairs, Store
from .check import EndOfPass
from .corpus import Corpus, count_tokens
from .families import decoder_layers, family_of
from .layers import block_replaced, layer_of
from .measures import Agreement, compare_walks
from .progress import Progress
from .residence import resident, set_aside
from .running import cast_parameters
from .walk import Walk, start_walk

# make_student(layer, cache, on_step) gives a module for Y - X. It calls cache() only if it has no
# student from an earlier run, and on_step(done, all) as it goes.
MakeStudent = Callable[[int, Callable[[], _engine.Cache], Callable[[int, int], object]], nn.Module]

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
    *,
    in_order: bool = True,
) -> Fitted:
    """Without `in_order`, each student reads the teacher's X."""
    depth, width = len(decoder_layers(model)), model.config.get_text_config().hidden_size
    rows, students = count_tokens(corpus.training), dict[int, nn.Module]()
    work = len(layers) + SHARE_OF_WALKING * (max(layers, default=-1) + 1 - len(layers))
    with ExitStack() as stack, progress.stage("fitting", work) as advance:
        pairs = Pairs(rows, width, stack.enter_context(store.place(8 * rows * width)))
        start = partial(start_walk, model, store=store, stack=stack)
        checks = start(corpus.held_out), start(corpus.held_out)
        teacher = start(corpus.training)
        shrunk = start(corpus.training) if in_order and len(layers) > 1 else None

        def cache(index: int, stepped: list[Walk]) -> _engine.Cache:
            with progress.timing("running the teacher"):
                pairs.rewind()
                for number in range(len(corpus.training)):
                    x, y = teacher.step_tapped(index, number)
                    pairs.add(_block_input(shrunk, index, number) if shrunk and students else x, y)
                stepped.append(teacher)
            advance(SHARE_OF_WALKING)
            return pairs.cache()

        for index in range(depth):
            with resident(model, index):
                stepped: list[Walk] = []
                on_step = partial(_advance_by_step, advance)
                student = None
                if index in layers:
                    student = make_student(index, partial(cache, index, stepped), on_step)
                    cast_parameters(student.to(model.device), model.dtype)
                    students[index] = student
                with progress.timing("running the teacher"), ExitStack() as replaced:
                    onward = index < max(layers, default=-1)
                    checks[0].step_all(index)
                    if onward and not stepped:
                        teacher.step_all(index)
                        advance(1 if student else SHARE_OF_WALKING)
                    if student:
                        replaced.enter_context(block_replaced(model, index, student))
                    checks[1].step_all(index)
                    if onward and shrunk:
                        _follow(shrunk, index, teacher, has_drifted=bool(students))
                if student:
                    set_aside(model, student)
        return Fitted(students, compare_walks(*checks))


def _advance_by_step(advance: Callable[[float], object], _step: int, steps: int) -> None:
    advance((1 - SHARE_OF_WALKING) / steps)


def _follow(shrunk: Walk, index: int, teacher: Walk, *, has_drifted: bool) -> None:
    # A layer may leave keys and values for later ones among its arguments, and then has to run.
    shares = any(isinstance(value, Mapping) for value in shrunk.calls[0][index][1].values())
    if has_drifted or shares:
        return shrunk.step_all(index)
    for number in range(len(shrunk.batches)):
        shrunk.hidden[number] = teacher.hidden[number]
    return None


def _block_input(walk: Walk, index: int, number: int) -> Tensor:
    """Runs the layer only as far as X."""
    seen = []

    def stop(_module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        seen.append(arguments[0])
        raise EndOfPass

    first = layer_of(walk.model, index).get_submodule(family_of(walk.model.config).first)
    with first.register_forward_pre_hook(stop), suppress(EndOfPass):
        walk.output(index, number)
    return seen[0]
