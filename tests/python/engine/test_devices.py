"""A GPU's engine is tried before any work. A module on the meta device stands in for it."""

import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
import torch
from hyperexpert import _engine
from hyperexpert.engine.fitting import CPU, engine_for

DEVICE = torch.device("meta")
choose = engine_for.__wrapped__  # Without its memory of earlier answers.


@pytest.fixture
def module(monkeypatch):
    stand_in = mock.Mock(__spec__=ModuleSpec("hyperexpert._engine_meta", None))
    monkeypatch.setitem(sys.modules, "hyperexpert._engine_meta", stand_in)
    return stand_in


def test_an_engine_that_works_is_used(module):
    assert (choose(DEVICE).device, choose(DEVICE).gram) == (DEVICE, module.Gram)


def test_one_with_no_code_for_the_gpu_leaves_the_fitting_to_the_cpu(module):
    module.Gram().add.side_effect = _engine.Error("no kernel image is available")
    assert choose(DEVICE).device == CPU
    assert "does not run on meta (no kernel image" in choose(DEVICE).why_not


def test_so_does_an_install_without_one():
    assert (choose(DEVICE).device, choose(DEVICE).why_not) == (
        CPU,
        "this install has no engine for meta",
    )


def test_each_allocator_hands_back_its_memory_for_the_others_turn(module, monkeypatch):
    monkeypatch.setattr(torch.cuda, "empty_cache", module.empty_cache)
    engine = choose(DEVICE)
    module.reset_mock()
    with engine.turn():
        module.fit()
    assert [name for name, *_ in module.method_calls] == ["empty_cache", "fit", "release_memory"]
