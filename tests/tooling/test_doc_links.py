"""Every relative link in the manual leads to a file that exists, and to a heading that it has."""

import re

import pytest

from support import ROOT

MANUAL = sorted(ROOT.glob("docs/**/*.md"))


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def links_of(page):
    """The file and the anchor of each relative link."""
    targets = re.findall(r"\]\(([^)]*)\)", re.sub(r"`[^`]*`", "", prose_of(page)))
    parts = [target.partition("#") for target in targets if "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def anchors_of(page):
    """As GitHub makes them: in lower case, without punctuation, and with a number after each repeat."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{slugs[:i].count(slug)}" if slug in slugs[:i] else slug for i, slug in enumerate(slugs)}


def broken_links(page):
    links = links_of(page)
    return [
        (path, anchor) for path, anchor in links if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL], ids=lambda page: page.name)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in MANUAL} - {path for path, _ in links_of(ROOT / "README.md")} == set()


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path.resolve() / "page.md"
    page.write_text("# `out=`, again\n```\n# code\n```\n[a](#out-again) [`b`](page.md#code) [c](gone.md) `x[0](y)`\n")
    assert broken_links(page) == [(page, "code"), (page.with_name("gone.md"), "")]
