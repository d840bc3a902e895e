"""A result that shows itself as a table: as text in a terminal, and as HTML in a notebook."""

import abc
import html
import sys
import textwrap

_WIDTH = 120
_GAP = "  "


class Table(abc.ABC):
    @abc.abstractmethod
    def cells(self) -> list[tuple[str, ...]]:
        """The headings, and then the rows. The first column holds names."""

    @abc.abstractmethod
    def notes(self) -> list[str]:
        """The lines below the table."""

    def __repr__(self) -> str:
        rows = self.cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        while sum(widths) + len(_GAP) * (len(widths) - 1) > _WIDTH:
            widths[widths.index(max(widths))] -= 1
        lines = [_line(row, widths) for row in rows]
        return "\n".join([*lines, *(textwrap.fill(each, _WIDTH) for each in self.notes())])

    def show(self) -> None:
        """A notebook then does not show it again as the value of its cell."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if hasattr(shell, "kernel"):
            self._ipython_display_()
            self.__dict__["_shown_in"] = shell.get_parent()  # type: ignore[union-attr]
        else:
            print(self)

    def _ipython_display_(self) -> None:
        ipython = sys.modules["IPython"]
        cell: object = getattr(ipython.get_ipython(), "get_parent", dict)()
        if self.__dict__.get("_shown_in") is not cell:
            ipython.display.display({"text/plain": repr(self), "text/html": self._html()}, raw=True)

    def _html(self) -> str:
        def tagged(tag: str, texts: tuple[str, ...] | list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(each)}</{tag}>" for each in texts)

        headings, *rows = self.cells()
        body = "".join(f"<tr>{tagged('td', row)}</tr>" for row in rows)
        return f"<table><tr>{tagged('th', headings)}</tr>{body}</table>{tagged('p', self.notes())}"


def _line(row: tuple[str, ...], widths: list[int]) -> str:
    """A long name loses its start, and any other long cell goes on in the next line."""
    name = row[0] if len(row[0]) <= widths[0] else "…" + row[0][1 - widths[0] :]
    parts = [
        [name],
        *(textwrap.wrap(c, max(w, 1)) for c, w in zip(row[1:], widths[1:], strict=True)),
    ]
    lines = (
        _GAP.join("".join(cell[n : n + 1]).ljust(w) for cell, w in zip(parts, widths, strict=True))
        for n in range(max(map(len, parts)))
    )
    return "\n".join(each.rstrip() for each in lines)
