"""Tiny random models of each layout, and a text to run them on. Nothing is downloaded."""

import os
import random
from unittest import mock

import pytest
import torch
import transformers as hf
from hyperexpert.runtime.families import FAMILIES
from tiny import LAYOUTS, save_teacher, tiny_model

pytest.register_assert_rewrite("decoder_runs", "distill_runs")
torch.set_num_threads(1)
hf.logging.disable_progress_bar()


@pytest.fixture(scope="session", autouse=True)
def _modules_cache(tmp_path_factory):
    """Keeps the code of the tests' model folders out of the user's cache."""
    folder = str(tmp_path_factory.mktemp("modules"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", folder)
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", folder)
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_users_cache(tmp_path_factory):
    """For what modules' fixtures run."""
    folders = {f"XDG_{own}_HOME": str(tmp_path_factory.mktemp(own)) for own in ("CACHE", "STATE")}
    with mock.patch.dict(os.environ, **folders):
        yield


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def _families_restored():
    with mock.patch.dict(FAMILIES):
        yield


@pytest.fixture(params=LAYOUTS)
def model(request):
    return tiny_model(request.param)


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    folder = save_teacher(tiny_model("llama"), tmp_path_factory.mktemp("teacher"))
    return hf.AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def ids():
    return torch.randint(3, 40, (2, 9), generator=torch.Generator().manual_seed(1))


@pytest.fixture
def text(tmp_path):
    """1,000 characters, a token each. Only the last tenth has digits."""
    pick = random.Random(0).choices
    path = tmp_path / "a text.txt"
    path.write_text("".join(pick("abcdefghijklmnopqrstuvwxyz \n", k=900) + pick("0123", k=100)))
    return path


@pytest.fixture
def teacher_flags(tmp_path, text):
    """--model and --text for a saved GPT-2."""
    return ["--model", save_teacher(tiny_model("gpt2"), tmp_path / "gpt2"), "--text", str(text)]
