import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs import cli_reference
from tests.docs.pages import PAGES, tokens_of
from tests.support.files import PROJECT


def targets_of(page):
    """The files that the page links to, each with its anchor. Other sites are not asked."""
    for child in (child for token in tokens_of(page) for child in token.children or ()):
        address = urlsplit(child.attrs.get("href") or child.attrs.get("src") or "https:")
        if not address.scheme:
            yield (page.parent / unquote(address.path)).resolve() if address.path else page, address.fragment


def anchors_of(page):
    """As GitHub makes them."""
    tokens = tokens_of(page)
    titles = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_links_lead_somewhere(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in targets_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {path for path, _ in targets_of(PROJECT / "README.md")}
    assert {page.resolve() for page in PROJECT.glob("docs/**/*.md")} - linked == set()


def test_the_command_reference_is_current():
    assert (PROJECT / "docs/reference/cli.md").read_text() == cli_reference.page(), "run scripts/reference"
