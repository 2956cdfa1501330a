"""Dagster's UI and pull requests read Markdown, and users' text must stay text there."""

import re

from planforge.reports.text import one_line

_MARKDOWN = re.compile(r"[\\`*\[<&~$|@]|\b_|://|www\.|:[\w+-]+:|^(?!\w)|^\d+[.)] ")


def literal(text: str) -> str:
    """Only a code span stops all of Markdown, links and emoji included."""
    text = one_line(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if _MARKDOWN.search(text) else text


def cell(text: str) -> str:
    """In a table, a bar ends the cell even inside a code span."""
    return literal(text).replace("|", "\\|") if text else ""


def paragraphs(*texts: str) -> str:
    """Messages, with a paragraph for each of their lines."""
    return "\n\n".join(literal(line.strip()) for text in texts for line in text.splitlines() if line.strip())
