"""MkDocs hooks, which let the same Markdown serve the site and a reader of the clone.

They write each command's flags from its parser, keep the anchors of the classes' headings, and
bring in the files that lie outside docs/. mkdocstrings loads the one extension here as well.
"""

import argparse
import html
import posixpath
import re
import sys
import textwrap
from importlib import import_module
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]

# Where each file from outside docs/ goes in the site.
OUTSIDE = {
    "CHANGELOG.md": "reference/changelog.md",
    "CONTRIBUTING.md": "internals/contributing.md",
    "tools/train.py": "guides/train.py",
}

Row = tuple[list[str], str]  # the ways to write something, and what it means

HELP_LINE = re.compile(r"^`shardpipe (\w+) --help` lists the flags\.$", re.M)
API_HEADING = re.compile(r"^## (\w+)\n\n(?=::: )", re.M)
RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+\.\w+(?=[#)])")


class DataclassSignatures(griffe.Extension):
    """Tells mkdocstrings, which does not run the source, which decorators make an `__init__`."""

    def on_class_instance(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        for decorator in cls.decorators:
            if str(decorator.value) in ("frozen", "with_arguments"):
                decorator.value = griffe.ExprName("dataclasses.dataclass")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path, place in OUTSIDE.items():
        files.append(File.generated(config, place, abs_src_path=str(ROOT / path)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    markdown = RELATIVE_LINK.sub(lambda link: _link_in_site(link[0], page.file.src_uri), markdown)
    markdown = HELP_LINE.sub(lambda line: _describe_command(line[1]), markdown)
    # mkdocstrings writes a heading of its own, so ours leaves only its anchor.
    return API_HEADING.sub(lambda heading: f"[](){{#{heading[1].lower()}}}\n\n", markdown)


def _link_in_site(target: str, page: str) -> str:
    """Turn a link that is right in the clone into one that is right in the site."""
    source = next((path for path, place in OUTSIDE.items() if place == page), f"docs/{page}")
    path = posixpath.normpath(posixpath.join(posixpath.dirname(source), target))
    place = OUTSIDE.get(path) or posixpath.relpath(path, "docs")
    return posixpath.relpath(place, posixpath.dirname(page) or ".")


def _describe_command(name: str) -> str:
    """What `shardpipe NAME --help` prints, as Markdown."""
    if str(ROOT) not in sys.path:  # document this checkout, whatever is installed
        sys.path.insert(0, str(ROOT))
    module = import_module(f"shardpipe.cli.{name}")
    parser = argparse.ArgumentParser(add_help=False)
    module.add_arguments(parser)
    blocks = [_format_paragraph(text) for text in (module.__doc__ or "").strip().split("\n\n")]
    # argparse has no public way to list a parser's arguments.
    positional, general, *named = parser._action_groups
    groups = {"argument": positional._group_actions + general._group_actions}
    groups |= {str(group.title): group._group_actions for group in named}
    for title, actions in groups.items():
        blocks.append(_table(title, [_describe_argument(action) for action in actions]))
    return "\n\n".join(blocks)


def _format_paragraph(text: str) -> str:
    """A paragraph is prose, or a title and indented lines with two spaces between their columns."""
    title, _, body = text.partition("\n")
    if not (title.endswith(":") and body.startswith("  ")):
        return _escape_outside_code(text)
    body = textwrap.dedent(body)
    if title.startswith("example"):
        return "```sh\n" + re.sub(r"(?<=\S)( {2,})", r"\1# ", body) + "\n```"
    entries = (
        re.split(" {2,}", line, maxsplit=1) for line in re.sub(r"\n +", " ", body).split("\n")
    )
    return _table(title.removesuffix(":"), [([name], meaning) for name, meaning in entries])


def _describe_argument(action: argparse.Action) -> Row:
    choices = action.choices and "{" + ",".join(map(str, action.choices)) + "}"
    value = "" if action.nargs == 0 else action.metavar or choices or action.dest.upper()
    forms = [f"{flag} {value}".strip() for flag in action.option_strings or [""]]
    return forms, (action.help or "") % vars(action)


def _table(title: str, rows: list[Row]) -> str:
    lines = [f"| {title[:1].upper()}{title[1:]} | Meaning |", "|---|---|"]
    for names, meaning in rows:
        cell = "<br>".join(f'<code class="flag">{html.escape(name)}</code>' for name in names)
        lines.append(f"| {cell} | {_escape_outside_code(meaning)} |")
    return "\n".join(lines)


def _escape_outside_code(text: str) -> str:
    """Help is plain text, in which `*` is a glob. Only its backticks are markup."""
    parts = text.split("`")
    parts[::2] = (re.sub(r"[*_|\[\]]", r"\\\g<0>", html.escape(part, False)) for part in parts[::2])
    return "`".join(parts)
