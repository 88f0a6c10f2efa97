"""Reading the manual's pages, and running their examples."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
DOCS = sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))
PAGES = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", *DOCS]


def parse(text):
    """Every token, with those inside paragraphs and cells."""
    return [own for token in MarkdownIt().enable("table").parse(text) for own in (token, *(token.children or ()))]


def tokens(page, *kinds):
    return [token for token in parse((ROOT / page).read_text(encoding="utf-8")) if token.type in kinds]


def blocks(page, language):
    return [token for token in tokens(page, "fence") if token.info == language]


def run_examples(page):
    """A page's examples build on each other. Gives the names that they leave."""
    examples, names = blocks(page, "python"), {}
    assert examples
    for example in examples:
        source = "\n" * (example.map[0] + 1) + example.content  # so that a traceback shows the page's own line
        exec(compile(source, ROOT / page, "exec"), names)
    return names
