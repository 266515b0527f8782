"""The manual's examples run, its links lead somewhere, and its presets are valid."""

import re
import tomllib
from pathlib import Path

import jax
import pytest

from jaxrl_transfer.core import settings
from jaxrl_transfer.sweep import document
from jaxrl_transfer.sweep.config import Config, Expansion

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


def cells(table):
    config = settings.build(Config, document.apply_overrides(table, {}), "")
    return Expansion().cells(config)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if page.name == "sim-to-real.md":  # its planning takes longer than optimising does
        jax.config.update("jax_disable_most_optimizations", False)
        request.addfinalizer(lambda: jax.config.update("jax_disable_most_optimizations", True))
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_example_sweep_file_is_valid():
    assert len(cells(tomllib.loads(blocks(ROOT / "docs/sweeps.md", "toml")[0]))) == 8


@pytest.mark.parametrize("name", document.PRESETS)
def test_presets_are_valid(name):
    assert len(cells(document.read(document.PRESETS[name]))) > 1
