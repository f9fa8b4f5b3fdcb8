from collections.abc import Callable, Sequence
from enum import Enum
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .runtime.block import Form

_Array = NDArray[np.float32]
_Arrays = dict[str, Tensor]
_Widths = dict[int, list[int]]
_Progress = Callable[[int, int], object]

class Error(ValueError): ...

class Decoder:
    context: int
    end_ids: list[int]
    def __init__(
        self, folder: Path, adapter: Path | None, in_8_bits: bool, in_bf16: bool | None, seed: int
    ) -> None: ...
    def generate(
        self,
        prompt: Sequence[int],
        most: int,
        temperature: float,
        top_k: int,
        top_p: float,
        on_token: Callable[[int], bool],
        /,
    ) -> None: ...

def check_decoder_config(folder: Path, /) -> None: ...

class Gram:
    def __init__(self, width: int, /) -> None: ...
    def add(self, rows: Tensor, /) -> None: ...
    def mean(self) -> Tensor: ...

class Cache:
    def read(self, rows: Sequence[int], /) -> tuple[Tensor, Tensor]: ...

class GeneratorForm(Enum):
    reference = 0
    gated = 1

class StudentSize:
    def __init__(self, **fields: float) -> None: ...

class NeuronOptions:
    def __init__(self, **fields: float) -> None: ...

class RefineOptions:
    def __init__(self, **fields: float) -> None: ...

class Refined:
    before: float
    after: float

class DistillOptions:
    def __init__(self, **fields: Sequence[int] | float | GeneratorForm | None) -> None: ...

class JobOptions:
    def __init__(self, **fields: float) -> None: ...

class DistillModelOptions:
    def __init__(self, **fields: Sequence[int] | float | GeneratorForm | JobOptions) -> None: ...

class ShrinkDefaults:
    survey_tokens: ClassVar[int]
    held_out_every: ClassVar[int]
    @staticmethod
    def passes(tokens: int, is_routed: bool, /) -> float: ...

class WidthCosts:
    kl: list[float]
    per_neuron: int
    removable: bool
    def __init__(self, kl: Sequence[float], per_neuron: int, removable: bool, /) -> None: ...

class Block:
    def __init__(self, form: Form, tensors: _Arrays, /) -> None: ...
    def change(self, x: _Array, out: _Array) -> None: ...

class Layer:
    def __init__(
        self,
        form: Form,
        teacher: _Arrays,
        cache: Cache,
        sensitivity: Tensor,
        options: NeuronOptions,
        /,
    ) -> None: ...
    def costs(self) -> list[WidthCosts]: ...
    def narrowed(self, widths: Sequence[int], /) -> _Arrays: ...
    def within_budget(self, size: StudentSize, /) -> _Arrays: ...
    def refine(self, student: _Arrays, options: RefineOptions, progress: _Progress) -> Refined: ...

class Report:
    def __init__(self, title: str, /) -> None: ...
    def heading(self, text: str, /) -> None: ...
    def paragraph(self, text: str, /) -> None: ...
    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]], /) -> None: ...
    def chart(
        self,
        title: str,
        x_label: str,
        y_label: str,
        lines: Sequence[tuple[str, Sequence[tuple[float, float]]]],
        log_y: bool,
        /,
    ) -> None: ...
    def html(self) -> str: ...

def model_files(folder: Path, /) -> tuple[list[Path], list[Path]]: ...
def copy_file(source: Path, target: Path, /) -> None: ...
def read_ids(file: Path, model: Path, /) -> NDArray[np.int32]: ...
def distill_model(
    folder: Path,
    ids: NDArray[np.int32],
    out: Path,
    options: DistillModelOptions,
    in_bf16: bool,
    watcher: object,
    /,
) -> str: ...
def open_cache(folder: Path, uint16_is_bf16: bool = False) -> Cache: ...
def cache_of(x: Tensor, y: Tensor) -> Cache: ...
def multiply(a: _Array, b: _Array, bias: _Array | None, out: _Array) -> None: ...
def attention(
    q: _Array, k: _Array, v: _Array, out: _Array, log_sum: _Array, scale: float, /
) -> None: ...
def attention_gradients(
    q: _Array,
    k: _Array,
    v: _Array,
    out: _Array,
    log_sum: _Array,
    scale: float,
    d_out: _Array,
    gradients: Sequence[_Array],
    /,
) -> None: ...
def generated(arrays: Sequence[_Array], base: _Array, out: _Array, /) -> None: ...
def generated_gradients(
    arrays: Sequence[_Array], d_out: _Array, gradients: Sequence[_Array | None], /
) -> None: ...
def set_threads(count: int, /) -> None: ...
def use_bf16_products(wanted: bool, /) -> bool: ...
def instruction_set() -> str: ...
def total_memory() -> int: ...
def width_step(full: _Widths, is_stock: bool, /) -> int: ...
def even_widths(full: _Widths, keep: float, /) -> _Widths: ...
def share_widths(mlps: Sequence[WidthCosts], parameters: int, multiple: int, /) -> list[int]: ...
def distill(
    cache: Cache, options: DistillOptions, parameters: int | None, progress: _Progress
) -> tuple[_Arrays, str]: ...
