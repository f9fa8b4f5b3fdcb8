"""Replaces blocks in order. Each student reads what the shrunk layers before it really give, and
aims at the teacher's own Y, so it also undoes what it can of their errors. GPTAQ calls this
asymmetric calibration (Li and others, 2025)."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..calibration.data import Calibration
from ..engine.kernels import bf16_products, on_engine
from ..models.running import blocks_on_engine, cast_parameters
from ..models.weights import read_block
from ..pipeline.activations import Pairs
from ..pipeline.agreement import Agreement, compare
from ..pipeline.driver import Driver
from ..pipeline.stream import Stream
from ..runtime.block import Block
from ..runtime.layers import block_replaced
from .students import Students

SHARE_OF_RUNNING = 0.2  # Of a fitted layer's time, for the progress bar.


@dataclass(frozen=True)
class Fitted:
    students: Students
    held_out: Agreement
    held_out_text: Agreement | None  # On the user's part of the held-out text alone.

    @property
    def kl(self) -> float:
        """The larger of the two."""
        return max(found.kl for found in (self.held_out, self.held_out_text) if found)


@torch.no_grad()
def fit_in_order(
    model: PreTrainedModel, data: Calibration, students: Students, *, in_order: bool = True
) -> Fitted:
    """Has `students` made, and measures them on the held-out text. The model is unchanged.

    Without `in_order`, each student reads the teacher's X.
    """
    with Driver(model, data.training, students.space) as driver:
        fitting = _Fitting(driver, data, students, in_order=in_order)
        costs = {i: 1 if i in students.layers else SHARE_OF_RUNNING / 2 for i in driver.layers}
        driver.run("fitting", fitting, costs)

        def measured(batches: int | None) -> Agreement:
            streams = fitting.held_out_teacher, [fitting.held_out_shrunk]
            numbers = streams[0].numbers[-len(data.held_out) :][:batches]
            return driver.space.ranks.from_first(lambda: compare(*streams, numbers))[0]

        users = measured(data.user_batches) if data.user_batches else None
        return Fitted(students, measured(None), users)


class _Fitting:
    """The pass. The training text and the held-out text each go through the teacher in one stream,
    and through the shrunk model in another."""

    def __init__(
        self, driver: Driver, data: Calibration, students: Students, *, in_order: bool
    ) -> None:
        self.driver, self.students, self.timing = driver, students, driver.space.progress.timing
        self.held_out_teacher = driver.stream(data.held_out)
        self.held_out_shrunk = driver.stream(data.held_out)
        self.teacher, self.teacher_passed = driver.stream(), -1
        needs_two = in_order and len(students.layers) > 1
        self.shrunk = _ShrunkStream(driver.stream()) if needs_two else None

    def __call__(self, index: int) -> None:
        model = self.driver.model
        with self.timing("checking"), bf16_products(False):
            ends_at_y = _step_and_compare(self.held_out_teacher, index)
        if self.shrunk:
            self.shrunk.enter(index, ends_at_y=ends_at_y)
        student = self._student(index) if index in self.students.layers else None
        more_to_fit = index < max(self.students.layers, default=-1)
        if more_to_fit and self.teacher_passed < index:
            with self.timing("running layers"), blocks_on_engine(model, [index]):
                self.teacher.step(index)
        with block_replaced(model, index, student) if student else nullcontext():
            with self.timing("checking"), bf16_products(False):
                self.held_out_shrunk.step(index)
            if more_to_fit and self.shrunk:
                with self.timing("running layers"):
                    self.shrunk.leave(self.teacher, has_drifted=bool(self.students.made))
        if student:
            self.driver.set_aside(student)

    def _student(self, index: int) -> Block:
        def advance(share: float) -> None:
            self.driver.advance((1 - SHARE_OF_RUNNING) * share)

        student = self.students.make(index, partial(self._capture, index), advance)
        cast_parameters(student.to(self.driver.model.device), self.driver.model.dtype)
        return student

    def _capture(self, index: int) -> Pairs:
        def pair(number: int) -> tuple[Tensor, Tensor]:
            x, y = self.teacher.step_tapped(index, number)
            return self.shrunk.block_input(number) if self.shrunk and self.students.made else x, y

        with self.timing("running layers"), blocks_on_engine(self.driver.model, [index]):
            pairs = self.driver.collect(pair, self.students.surveys[index].prompt_weight)
        self.teacher_passed = index
        self.driver.advance(SHARE_OF_RUNNING)
        return pairs


def _step_and_compare(stream: Stream, index: int) -> bool:
    """Whether the layer's output is its block's Y."""
    _, y = stream.step_tapped(index, 0)
    stream.step(index, stream.numbers[1:])
    return bool((stream.hidden[0].to(y) - y).norm() <= 1e-6 * y.norm())


class _ShrunkStream:
    """The shrunk model's hidden states. In a layer that ends with its block, they wait at X for the
    student, so that attention runs once."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.enter(0, ends_at_y=False)

    def enter(self, index: int, *, ends_at_y: bool) -> None:
        self.index, self.ends_at_y, self.waiting = index, ends_at_y, set[int]()

    def block_input(self, number: int) -> Tensor:
        if number in self.waiting:
            return self.stream.hidden[number].to(self.stream.model.device)
        x = self.stream.block_input(self.index, number)
        if self.ends_at_y:
            self.stream.hidden[number] = x
            self.waiting.add(number)
        return x

    def leave(self, teacher: Stream, *, has_drifted: bool) -> None:
        """Once the student, if there is one, is in the model."""
        stream = self.stream
        # A layer may leave keys and values for later ones among its arguments, and then has to run.
        _, keywords = stream.calls[0][self.index]
        if not (has_drifted or any(isinstance(value, Mapping) for value in keywords.values())):
            for number in stream.numbers:
                stream.hidden[number] = teacher.hidden[number]
        elif self.ends_at_y:
            change = on_engine(read_block(stream.model, self.index))
            for number in stream.numbers:
                x = self.block_input(number)
                stream.hidden[number] = x + change(x)
        else:
            stream.step(self.index)
