"""Reports that read well in a terminal and in a notebook."""

import html
import io
import re
from collections.abc import Sequence
from typing import Any


class Report(str):
    """A table as text, which a notebook shows as HTML. `rows` holds its values by column."""

    rows: list[dict[str, Any]]
    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def report(rows: Sequence[dict[str, Any]], footer: Sequence[str]) -> Report:
    """Numbers are aligned right, and a zero is left blank."""
    columns = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    sides = ["left" if isinstance(rows[0][name], str) else "right" for name in columns]
    cells = [[_shown(row[name]) for name in columns] for row in rows]
    result = Report("\n".join([_as_text(columns, sides, cells), *footer]))
    result.rows = list(rows)
    result._html = _as_html(columns, sides, cells) + "".join(
        f"<div>{html.escape(line)}</div>" for line in footer
    )
    return result


def _shown(value: Any) -> str:
    if isinstance(value, str) or not value:
        return value or ""
    return f"{value:,.3f}" if isinstance(value, float) else f"{value:,}"


def _as_text(columns: list[str], sides: list[Any], cells: list[list[str]]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    headers = [Column(name, justify=side) for name, side in zip(columns, sides, strict=True)]
    table = Table(
        *headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for row in cells:
        table.add_row(*row)
    text = io.StringIO()
    Console(
        file=text, width=10_000, color_system=None, markup=False, emoji=False, force_jupyter=False
    ).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _as_html(columns: list[str], sides: list[str], cells: list[list[str]]) -> str:
    def line(tag: str, texts: list[str]) -> str:
        style = "white-space:pre-wrap;vertical-align:top;text-align"
        parts = zip(sides, map(_folded, texts), strict=True)
        return (
            "<tr>" + "".join(f'<{tag} style="{style}:{s}">{t}</{tag}>' for s, t in parts) + "</tr>"
        )

    body = "".join(line("td", row) for row in cells)
    return f"<table><thead>{line('th', columns)}</thead><tbody>{body}</tbody></table>"


def _folded(text: str) -> str:
    """`text` as HTML, where indented lines open on a click on the line above them."""
    details = r"<details><summary>\1</summary>\2</details>"
    return re.sub(r"(.*)\n((?:  .*\n?)+)", details, html.escape(text))
