"""Saves and loads a transformers model in which some feed-forward blocks were replaced.

A folder holds the stock config with a `hyperexpert` entry that describes the new blocks, and
copies of the files in CODE, so it loads wherever transformers is installed.
"""

import copy
import filecmp
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from .block import STOCK_SUFFIX, Block, Form, Mlp
from .families import decoder_layers, entry_of, family_of, layers_path
from .hyper_expert import GemmaHyperExpert, check_finite
from .layers import replace_block, replacements, set_attributes
from .router_logits import report_router_logits
from .staging import CARD, CONFIG, RECORD, REPORT, files_in, keep_edited, staging, switch

FORMAT_VERSION = 1
CODE = ["modeling_hyperexpert.py", "block.py", "families.py", "hyper_expert.py", "layers.py"]
CODE += ["router_logits.py", "staging.py"]
WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
TIED = "tie_word_embeddings"
AUTO_MAP = {"AutoModelForCausalLM": "modeling_hyperexpert.ShrunkForCausalLM"}
ALWAYS_FP32 = ("router.selection_bias", "router_norm.weight")  # As precise as the teacher's.

# A stock class would fill the replaced blocks with random weights. It finds this in the config
# as the name of the weights' file, and stops with it as its message.
STOCK_CLASS_GUARD = (
    "this model was shrunk by hyperexpert, and no stock class can hold it. Load it with "
    "AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)"
)


class ExpertChange(nn.Module):
    """An expert without its residual, which the decoder layer adds."""

    def __init__(self, expert: GemmaHyperExpert) -> None:
        super().__init__()
        self.expert = expert

    def forward(self, x: Tensor) -> Tensor:
        return self.expert.change(x)


def expert_dtype(model_dtype: torch.dtype) -> torch.dtype:
    # fp16 lacks the range for the cubic term and for weights with the channel scales folded in.
    return torch.float32 if model_dtype == torch.float16 else model_dtype


class ShrunkForCausalLM:
    """What AutoModelForCausalLM calls. The model that it returns has the teacher's own class."""

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Nothing to do: save_model writes the config's auto_map."""

    @classmethod
    def from_pretrained(cls, name: str | Path, *arguments: Any, **options: Any) -> Any:
        config = options.pop("config", None)
        if config is None:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        wants_report = options.pop("output_loading_info", False)
        config, shrunk = _shrunk_class(config)
        model, report = shrunk.from_pretrained(
            name, *arguments, config=config, output_loading_info=True, **options
        )
        check_complete(name, report)
        make_saveable(model)
        return (model, report) if wants_report else model

    @classmethod
    def _from_config(cls, config: PreTrainedConfig, **options: Any) -> Any:
        """Without weights: the blocks' are zero."""
        config, shrunk = _shrunk_class(config)
        return make_saveable(shrunk._from_config(config, **options))


def is_shrunk(config: PreTrainedConfig) -> bool:
    """Whether a folder's config describes replaced blocks."""
    return bool(entry_of(config).get("blocks"))


def check_complete(name: str | Path, report: dict[str, Any]) -> None:
    """transformers only warns of weights that it had to make up."""
    missing = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    if missing:
        raise ValueError(
            f"{name} lacks {len(missing)} of the weights that its config describes, such as "
            f"{missing[0]}"
        )


def make_saveable(model: PreTrainedModel, teacher: str | None = None) -> PreTrainedModel:
    """Finishes a model whose blocks were replaced: its save_pretrained describes them, and their
    matrices and routers answer as stock ones do. `teacher` is a fingerprint."""
    if not isinstance(model.save_pretrained, partial):
        set_attributes(model, {"save_pretrained": partial(save_model, model)})
        report_router_logits(model)
    if teacher:
        text = model.config.get_text_config()
        text.hyperexpert = entry_of(text) | {"teacher": teacher}
    _rename_matrices(model, STOCK_SUFFIX)
    # Saving undoes what loading converted, and in transformers 5.17 packs unpacked weights again.
    conversions = getattr(model, "_weight_conversions", None) or ()
    if any("Dequantize" in repr(getattr(step, "operations", "")) for step in conversions):
        set_attributes(model, {"_weight_conversions": None})  # The family's own then apply.
    return model


def _rename_matrices(model: PreTrainedModel, suffix: str) -> None:
    mlps: list[Any] = [m for m in model.modules() if type(m).__name__ == Mlp.__name__]
    for mlp in mlps:
        if hasattr(mlp, "rename"):  # Not in the code that a folder of release 0.1 carries.
            mlp.rename(suffix)


@contextmanager
def stored_names(model: PreTrainedModel) -> Iterator[None]:
    """The blocks' tensors under the names that they have in files."""
    _rename_matrices(model, "")
    try:
        yield
    finally:
        _rename_matrices(model, STOCK_SUFFIX)


def save_model(
    model: PreTrainedModel, save_directory: str | Path, *arguments: Any, **options: Any
) -> None:
    """PreTrainedModel.save_pretrained, with the description and the code that loading needs. The
    folder changes all at once."""
    if not str(save_directory):
        raise ValueError("the folder's name is empty")
    folder = Path(save_directory)
    if options.get("push_to_hub"):
        options.setdefault("repo_id", folder.name)
    if not model.should_save_on_this_rank(options.get("is_main_process", True)):
        _write(model, folder, *arguments, **options)
        return
    with staging(folder) as staged:
        _write(model, staged, *arguments, **options)
        if replacements(model):
            write_code(staged)
        for path in staged.glob("*.safetensors"):  # safetensors ignores the umask.
            path.chmod(staged.stat().st_mode & 0o666)
        switch(folder, _outdated(folder, staged))


def _write(model: PreTrainedModel, folder: Path, *arguments: Any, **options: Any) -> None:
    live_names = list(model.state_dict())
    with stored_names(model):
        state = model.state_dict()
        if given := options.get("state_dict"):
            stored = dict(zip(live_names, state, strict=True))
            state = {stored.get(name, name): tensor for name, tensor in given.items()}
        config, buffers = _saved_config(model), dict(model.named_buffers())
        check_finite({name: t for name, t in state.items() if name not in buffers}, "the model")
        options["state_dict"] = state | _unshared_layers(model, state)
        old = set_attributes(model, {"config": config})
        try:
            type(model).save_pretrained(model, folder, *arguments, **options)
        finally:
            set_attributes(model, old)


def _unshared_layers(model: PreTrainedModel, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies of the layers' tensors that are views of fused weights, or that two layers have."""
    seen, copies, prefix = set[int](), {}, layers_path(model) + "."
    for name, tensor in state.items():
        if name.startswith(prefix) and not tensor.is_meta:
            storage = tensor.untyped_storage()
            if storage.nbytes() != tensor.nbytes or storage.data_ptr() in seen:
                copies[name] = tensor.clone(memory_format=torch.contiguous_format)
            seen.add(storage.data_ptr())
    return copies


def _outdated(folder: Path, staged: Path) -> list[str]:
    """The earlier weights and, unless the new are the same, all that a run wrote about them."""
    new = [name for name in files_in(staged) if WEIGHTS.fullmatch(name)]
    if not (new and (staged / CONFIG).exists()):  # An adapter, or a variant, lies beside them.
        return []
    old = [path.name for path in folder.iterdir() if WEIGHTS.fullmatch(path.name)]
    if not (folder / RECORD).exists() or filecmp.cmpfiles(folder, staged, new, False)[0] == new:
        return old
    keep_edited(folder, [CARD], staged)
    return [*old, RECORD, CARD, REPORT]


def tying(model: PreTrainedModel) -> dict[str, bool]:
    """The entry that the config and its text config need, where they misdescribe the head."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = embedding.get_parameter("weight") is head.get_parameter("weight")
    return {} if bool(getattr(model.config, TIED, False)) == tied else {TIED: tied}


def write_code(folder: Path) -> None:
    for name in CODE:
        shutil.copyfile(Path(__file__).with_name(name), folder / name)


def description(model: PreTrainedModel) -> dict[str, Any]:
    """The config's `hyperexpert` entry, of a model under its stored names."""
    return {
        "format_version": FORMAT_VERSION,
        "family": asdict(family_of(model.config)),
        "teacher": entry_of(model.config).get("teacher"),
        "blocks": {str(i): _describe(i, module) for i, module in replacements(model).items()},
    }


def _saved_config(model: PreTrainedModel) -> PreTrainedConfig:
    """A copy of the model's config, as its folder needs it."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for part in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
        part.dtype = model.dtype
    text = config.get_text_config()
    vars(text).pop("hyperexpert", None)
    for part in (config, text):
        part.update(tying(model))
    if not replacements(model):
        return config
    text.hyperexpert = description(model)
    config.auto_map = AUTO_MAP
    stock: Any = type(config)

    # save_pretrained removes the guard just before this call. Adding it to the file afterwards
    # would leave an unguarded folder to a save that is interrupted.
    def to_json_file(self: PreTrainedConfig, path: str | Path, use_diff: bool = True) -> None:
        self.transformers_weights = self.get_text_config().transformers_weights = STOCK_CLASS_GUARD
        stock.to_json_file(self, path, use_diff)

    config.__class__ = _subclass(stock, to_json_file=to_json_file)
    return config


def _describe(index: int, module: Any) -> dict[str, Any]:
    kind = type(module).__name__  # A folder's code and the package each define these classes.
    if kind == Block.__name__:
        shapes = {name: list(tensor.shape) for name, tensor in module.state_dict().items()}
        return {"form": asdict(module.form), "shapes": shapes}
    if kind == ExpertChange.__name__:
        sizes = {name: getattr(module.expert, name) for name in "dcrb"}
        sizes["normalize"] = module.expert.input_scale is not None
        if getattr(module.expert, "form", None) == "gated":  # Release 0.1 refuses these keys.
            sizes |= {"form": "gated"} | ({"top_k": k} if (k := module.expert.top_k) else {})
        return {"expert": sizes}
    raise ValueError(f"cannot save layer {index}: its block is a {kind}, which no folder can load")


def _build(described: dict[str, Any], dtype: torch.dtype) -> nn.Module:
    if "expert" in described:
        return ExpertChange(GemmaHyperExpert(**described["expert"])).to(expert_dtype(dtype))
    tensors = {
        name: torch.zeros(shape, dtype=torch.float32 if name in ALWAYS_FP32 else dtype)
        for name, shape in described["shapes"].items()
    }
    return Block(Form(**described["form"]), tensors).requires_grad_()


def _shrunk_class(saved: PreTrainedConfig) -> tuple[PreTrainedConfig, Any]:
    """The stock config, and a class that puts the saved blocks in before weights are loaded."""
    config: Any = copy.deepcopy(saved)
    text, entry = config.get_text_config(), entry_of(config)
    if not is_shrunk(config):
        raise ValueError(f"the config of {config.name_or_path} describes no replaced blocks")
    if entry["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{config.name_or_path} has format_version {entry['format_version']}, newer than "
            f"{FORMAT_VERSION}: upgrade hyperexpert"
        )
    text.hyperexpert = {"family": entry["family"], "teacher": entry["teacher"]}
    for part in (config, text):
        vars(part).pop("transformers_weights", None)
        vars(part).pop("auto_map", None)
    names, by_config = config.architectures, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    stock: Any = getattr(transformers, names[0]) if names else by_config[type(config)]

    def initialize(self: Any, *arguments: Any, **options: Any) -> None:
        self.__class__ = stock
        stock.__init__(self, *arguments, **options)
        for index, described in entry["blocks"].items():
            dtype = next(decoder_layers(self)[0].parameters()).dtype
            replace_block(self, int(index), _build(described, dtype))

    return config, _subclass(stock, __init__=initialize)


def _subclass(stock: type, **methods: object) -> type:
    """transformers picks weight conversions and kernels by a class's name and module."""
    return type(stock.__name__, (stock,), {"__module__": stock.__module__, **methods})
