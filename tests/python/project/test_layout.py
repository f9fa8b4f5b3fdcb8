"""The rules that keep the headers' folders apart."""

import re

import pytest
from tiny import ROOT

HEADERS = ROOT / "include/hyperexpert"
ORDER = ["core", "backend", "autodiff", "ops", "nn", "models", "optim", "io", "mpi"]
ORDER += ["pretrained", "data", "report", "train", "walk", "distill", "shrink"]
FOLDERS = [folder for folder in ORDER if (HEADERS / folder).is_dir()]


def text_of(folder):
    return "".join(path.read_text() for path in (HEADERS / folder).rglob("*.hpp"))


def test_no_header_only_forwards():
    gathering = {HEADERS / "backend/cpu.hpp", HEADERS / "backend/cpu/eigen_cholesky.hpp"}
    for path in set(HEADERS.glob("*/**/*.hpp")) - gathering:
        assert re.sub(r"#pragma once|#include .*|//.*", "", path.read_text()).strip(), path


def test_shrinking_needs_nothing_of_distilling():
    assert "hyperexpert/distill" not in text_of("shrink")


def test_every_folder_has_a_place_in_the_order():
    assert {path.name for path in HEADERS.iterdir() if path.is_dir()} <= set(ORDER)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_includes_only_those_before_it(folder):
    included = set(
        re.findall(r'#include (?:"|<(?=hyperexpert))(?:hyperexpert/)?([^/">]*)', text_of(folder))
    )
    assert included
    assert included <= set(ORDER[: ORDER.index(folder) + 1])


@pytest.mark.parametrize("folder", ["autodiff", "ops", "nn", "models", "optim"])
def test_portable_code_names_no_back_end(folder):
    code = re.sub(r'//.*|".*"', "", text_of(folder))
    assert not re.findall(r"EigenCpu|CublasGpu|Eigen::", code)
    assert "hyperexpert/backend" not in text_of(folder)


def test_the_librarys_errors_name_no_flag():
    messages = re.findall(r"(?:require|fail)\(.*?\);", text_of(""), flags=re.DOTALL)
    assert [message for message in messages if re.search(r'[" ]--[a-z]+[ :]', message)] == []


def test_the_gpu_back_end_needs_no_eigen():
    assert not re.findall(r"#include .*(?:Eigen|/cpu)", text_of("backend/cuda"))


def test_the_library_never_prints_or_exits():
    assert not re.findall(r"std::c(?:out|err|log)|\b(?:f?printf|exit|abort|assert)\(", text_of(""))


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_the_manuals_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
