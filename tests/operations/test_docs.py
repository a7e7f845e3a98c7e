"""The manual's links, commands and paths are those of today's product."""

import re
from pathlib import Path

import typer

from fanwall_cli import make_app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    slugs = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
    return slugs | set(re.findall(r'<a id="(.*?)">', prose(page)))


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", prose(PAGES[0]), re.MULTILINE))
    assert listed == {page.name for page in PAGES[2:]}


def command_lines(page):
    """What follows `fanwall` where a page types it, in a block or within a sentence."""
    for block in FENCED.findall(page.read_text()):
        block = block.replace("\\\n", " ")
        yield from re.findall(r"^ *(?:\$ )?(?:sudo )?(?:\S*/)?fanwall (.*)", block, re.MULTILINE)
    yield from re.findall(r"`(?:sudo )?fanwall ([^`]*)`", prose(page))


def test_every_command_and_option_exists():
    root, unknown, seen = typer.main.get_command(make_app()), [], 0
    for page in PAGES:
        for line in command_lines(page):
            command, words = root, re.split(r" (?:--|\||&&|#) |\$\(", line)[0].split()
            while words and words[0] in getattr(command, "commands", ()):
                command = command.commands[words.pop(0)]
            known = {name for each in command.params for name in each.opts + each.secondary_opts}
            wrong = {word for word in words if word.startswith("--")} - known - {"--help"}
            if wrong or (hasattr(command, "commands") and words and words[0].isalpha()):
                unknown.append(f"{page.name}: fanwall {line}")
            seen += 1
    assert seen and unknown == []


def test_every_path_in_the_checkout_exists():
    folders = "|".join({path.parts[-2] for path in ROOT.glob("[a-z]*/*")} - {"build", "dist"})
    paths = {
        path
        for page in PAGES
        for path in re.findall(rf"[` ]((?:{folders})/[\w/.-]*\w)[` ]", page.read_text())
    }
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
