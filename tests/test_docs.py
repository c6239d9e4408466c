"""The manual names only pages, headings, files and messages that exist."""

import ast
import re

import pytest

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target).lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_index_lists_every_page():
    listed = set(re.findall(r"\]\(([\w-]+\.md)", prose_of(ROOT / "docs/README.md")))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")} - {"README.md"}


def test_troubleshooting_quotes_real_messages():
    trees = [ast.parse(path.read_text("utf-8")) for path in ROOT.glob("lm/**/*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    said = "\n".join([*(str(node.value) for node in nodes), (ROOT / "Makefile").read_text("utf-8")])
    entries = re.findall(r"^- \*\*(`.*`)\*\*$", prose_of(ROOT / "docs/troubleshooting.md"), re.M)
    quoted = [message for entry in entries for message in re.findall("`(.*?)`", entry)]
    assert len(quoted) > 30
    assert [part for text in quoted for part in text.split("...") if part.strip() not in said] == []
