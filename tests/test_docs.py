"""The manual is true."""

import inspect
import re

import pytest
from helpers import TESTS, TorchLoader

import liveloader
from liveloader import DataLoader

ROOT = TESTS.parent
SOURCE = ROOT / "src" / "liveloader"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_code_blocks_run(page):
    exec(compile(code_of(page), str(page), "exec"), {"__name__": "manual"})


def test_the_api_page_has_every_public_name_with_its_arguments():
    page = (ROOT / "docs" / "api.md").read_text()
    stock = inspect.signature(TorchLoader).parameters
    options = [name for name in inspect.signature(DataLoader).parameters if name not in stock]
    methods = [name for name in vars(DataLoader) if name[0] != "_" and name not in stock]
    listed = dict(re.findall(r"^(?:\||##) `(\w+)(?:\((.*?)\))?[` ]", page, re.M))
    assert set(listed) == {*liveloader.__all__, *options, *methods, "batch_size"}
    for name, arguments in listed.items():
        if arguments:
            function = getattr(DataLoader, name, None) or getattr(liveloader, name)
            wanted = [each for each in inspect.signature(function).parameters if each != "self"]
            assert re.findall(r"(?:^|[ *])(\w+)", arguments) == wanted


@pytest.mark.parametrize("page", [*PAGES, ROOT / "examples" / "README.md"], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
