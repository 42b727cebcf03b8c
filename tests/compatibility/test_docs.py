"""The manual's links, options and quoted messages."""

import ast
import re

from project import ROOT

from pytest_modeleval.config.options import OPTIONS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "datasets/README.md", *sorted(ROOT.glob("docs/*.md"))]
NAMES = {name for name, _, _ in OPTIONS}


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(path):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def quoted_in_first_column(text):
    cells = re.findall(r"^\| (.*?) \|", text, re.MULTILINE)
    return [quote for cell in cells for quote in re.findall(r"`(.*?)`", cell)]


def strings(path):
    """With `...` for what an f-string fills in."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.JoinedStr):
            yield "".join(each.value if isinstance(each, ast.Constant) else "..." for each in node.values)
        elif isinstance(node, ast.Constant):
            yield str(node.value)


def test_every_relative_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def test_every_option_that_is_named_exists():
    unknown = [
        f"{page.name}: {name}"
        for page in [*PAGES, *ROOT.glob("docs/*.yml")]
        for name in re.findall(r"--modeleval-([a-z][a-z-]*)", page.read_text("utf-8"))
        if name not in NAMES
    ]
    assert unknown == []


def test_the_table_of_options_has_them_all():
    table = prose(ROOT / "docs/options.md").partition("\n## Options\n")[2].partition("\n## ")[0]
    assert set(quoted_in_first_column(table)) == NAMES


def test_every_message_that_troubleshooting_quotes_is_in_the_source():
    source = "\n".join(text for path in ROOT.glob("pytest_modeleval/**/*.py") for text in strings(path))
    quotes = quoted_in_first_column(prose(ROOT / "docs/troubleshooting.md"))
    assert quotes
    assert [quote for quote in quotes if quote not in source] == []
