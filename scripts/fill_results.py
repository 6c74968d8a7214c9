"""Rewrites each table of docs/results.md that follows a mark, from the files in that folder."""

import re
from pathlib import Path

from hyperjax.results import comparison
from hyperjax.results.tables import format_markdown

ROOT = Path(__file__).parents[1]
_MARKED_TABLE = re.compile(r"<!-- (results/\w+) -->\n\n(?:\|.*\n)*")


def _filled(mark: re.Match[str]) -> str:
    files = sorted((ROOT / mark[1]).glob("*.json"))
    table = comparison.table([comparison.read(file) for file in files])
    return f"<!-- {mark[1]} -->\n\n{format_markdown(*table)}\n"


if __name__ == "__main__":
    page = ROOT / "docs" / "results.md"
    page.write_text(_MARKED_TABLE.sub(_filled, page.read_text("utf-8")), "utf-8")
