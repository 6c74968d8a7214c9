"""Tables for a terminal, and in Markdown."""

import html
import re
from collections.abc import Sequence

# An underscore inside a word is no markup.
_MARKUP = re.compile(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])")
# Not every dialect lets a backslash escape these.
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "~": "&#126;", "$": "&#36;"})


class Text(str):
    """What a command prints. A notebook or a prompt shows it so too."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre; overflow-x: auto">{html.escape(self)}</pre>'


def format_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1
) -> str:
    """Aligns the first ``text_columns`` to the left, and the rest to the right."""
    lines = [[_printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = ["<"] * text_columns + [">"] * (len(header) - text_columns)
    return "\n".join(
        "  ".join(map("{:{}{}}".format, line, aligns, widths)).rstrip() for line in lines
    )


def format_markdown(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """The same table, in which every cell shows as the text that it is."""
    rule = ["---"] * text_columns + ["---:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(map(_literal, line))} |" for line in (header, rule, *rows))


def _literal(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _printable(text)).translate(_ENTITIES)


def _printable(text: str) -> str:
    """A name must not break the table or command the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
