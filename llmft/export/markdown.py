"""Puts a user's text into Markdown so that it stays text."""

import re

from llmft.console import printable


def plain(text: str) -> str:
    """
    >>> print(plain("<b>my_run</b> *1*"))
    &lt;b&gt;my_run&lt;/b&gt; \\*1\\*
    """
    escaped = re.sub(r"[\\`*\[\]#!~$|]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", _one_line(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def code(text: str) -> str:
    """Inline code, which may stand in a table's cell."""
    text = _one_line(text).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").encode(errors="backslashreplace").decode()
