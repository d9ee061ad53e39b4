import re
import runpy

import pytest
from helpers import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_api_reference_is_current():
    generate_reference = runpy.run_path(str(ROOT / "scripts/generate_api_reference.py"))["generate_reference"]
    assert (ROOT / "docs/api.md").read_text() == generate_reference(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_and_source_paths_exist(page):
    text = page.read_text()
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings], anchor
    for name in re.findall(r"`(\w+/[\w/]+\.(?:py|h|cu))`", text):
        assert (ROOT / name).exists() or (ROOT / "rotdet" / name).exists() or "my_file" in name, name
