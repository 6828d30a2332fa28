"""The README and the manual against the code. `make docs` checks the manual's own links."""

import pathlib
import re

import pytest

import ccvjax as cx
from ccvjax import models
from tests.conformance import translate_commands, translate_layers

ROOT = pathlib.Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(page):
    return page.read_text(encoding="utf-8")


def example(page):
    downloads = any("from_pretrained(" in block for block in BLOCK.findall(read(page)))
    return pytest.param(page, id=page.name, marks=[pytest.mark.download] if downloads else [])


@pytest.mark.parametrize("page", [example(page) for page in PAGES if BLOCK.search(read(page))])
def test_the_examples_run_in_one_namespace_for_each_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in BLOCK.findall(read(page)):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([\w./-]+)", read(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "module", [cx, cx.layers, cx.ops, cx.losses, cx.metrics, cx.optimizers, models]
)
def test_every_public_name_has_a_docstring_for_the_reference(module):
    def is_documented(name):
        # A dataclass or a named tuple without one is given its signature.
        text = getattr(module, name).__doc__
        return text and not text.startswith(f"{name}(")

    assert [name for name in module.__all__ if not is_documented(name)] == []


def test_the_guide_for_ccv_users_covers_all_80_constructors_and_the_commands():
    def translated(module):
        members = vars(module).items()
        own = (name for name, x in members if getattr(x, "__module__", "") == module.__name__)
        return {name for name in own if not name.startswith("_")}

    constructors = translated(translate_layers) | set(translate_layers.DIRECT)
    commands = translated(translate_commands) - {"torchvision_roi_align"}
    first_columns = " ".join(re.findall(r"(?m)^\| ([^|]*)", read(ROOT / "docs" / "from-ccv.md")))

    assert len(constructors) == 80
    assert constructors | commands <= set(re.findall(r"`(\w+)", first_columns))
