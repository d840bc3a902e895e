"""Layers of real networks, read from a CSV file."""

import dataclasses
import decimal
import math
import re
from pathlib import Path
from typing import Any

from jaxconv._core.problem import Shape, window
from jaxconv._tools.bench import table
from jaxconv._tools.case import Case

DEFAULT_FILE = Path(__file__).with_name("layers.csv")

_REQUIRED = ("size", "in_channels", "out_channels", "kernel")
_DEFAULTS = {
    "name": "",
    "family": "given",
    "batch": "1",
    "gpu_batch": "",
    "stride": "1",
    "padding": "0",
    "dilation": "1",
    "groups": "1",
    "transposed": "0",
}
_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


@dataclasses.dataclass(frozen=True)
class Layer:
    """A transposed layer is held as the convolution whose adjoint it is, so its input is `y`."""

    name: str
    family: str
    case: Case
    transposed: bool = False
    channels_first: bool = False

    @classmethod
    def of_problem(cls, text: str) -> "Layer":
        case = Case.parse(text)
        geometry = case.geometry
        is_plain = geometry.padding_mode == "zeros" and not geometry.flip
        if not is_plain or not all(low == high >= 0 for low, high in geometry.pads):
            raise ValueError(f"the peers need equal zeros at both ends and no flip, got {text!r}")
        if not 1 <= case.rank <= 3 or 0 in (*case.x, *case.y):
            raise ValueError(f"the peers need 1 to 3 axes and no empty array, got {text!r}")
        return cls(text, "given", case)

    @property
    def options(self) -> dict[str, Any]:
        return (
            self.case.options | {"layout": "channels_first"}
            if self.channels_first
            else self.case.options
        )

    def shape(self, name: str) -> Shape:
        """Of x, w or y, in its layout."""
        shape = getattr(self.case, name)
        if not self.channels_first:
            return tuple(shape)
        return (*shape[:-3:-1], *shape[:-2]) if name == "w" else (shape[0], shape[-1], *shape[1:-1])

    @property
    def flops(self) -> int:
        """Of one pass."""
        return 2 * math.prod(self.case.y[:-1]) * math.prod(self.case.w)

    @property
    def elements(self) -> int:
        return sum(map(math.prod, (self.case.x, self.case.w, self.case.y)))


def _number(column: str, cell: str, least: int = 1) -> int:
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?\d\d?", cell):
        exact = decimal.Decimal(cell)
        # 1.54E+03 may be a rounded 1536.
        if int(exact.as_tuple().exponent) <= 0 and exact == int(exact):
            cell = str(int(exact))
    # Spreadsheets write 8 as 8.0, or as 8,0. Three zeros might as well be thousands.
    whole = re.fullmatch(r"([+-]?\d+(?:_\d+)*)(?:[.,](?:0{1,2}|0{4,}))?", cell)
    if not whole:
        raise ValueError(f"{column} must be a whole number with no separator, got {cell!r}")
    if (number := int(whole[1])) < least:
        raise ValueError(f"{column} must be at least {least}, got {number}")
    return number


def _extents(column: str, cell: str) -> tuple[int, ...]:
    parts = re.split("[xX*\N{MULTIPLICATION SIGN}]", cell)
    return tuple(_number(f"each extent of {column}", part.strip()) for part in parts)


def _layer(given: dict[str, str], gpu: bool) -> Layer:
    if empty := [column for column in _REQUIRED if column not in given]:
        raise ValueError(f"{empty[0]} is empty")
    row = _DEFAULTS | given
    size, kernel = (_extents(column, row[column]) for column in ("size", "kernel"))
    columns = "gpu_batch" if gpu and row["gpu_batch"] else "batch", "in_channels", "out_channels"
    batch, inputs, outputs, stride, dilation, groups = (
        _number(column, row[column]) for column in (*columns, "stride", "dilation", "groups")
    )
    padding = _number("padding", row["padding"], least=0)
    flag = _TRUTHS.get(row["transposed"].lower(), row["transposed"])
    transposed = bool(_number("transposed", flag, least=0))
    if inputs % groups or outputs % groups:
        raise ValueError(f"groups must divide the {inputs} and {outputs} channels, got {groups}")
    if not len(kernel) == len(size) <= 3:
        shapes = f"{row['size']!r} and {row['kernel']!r}"
        raise ValueError(f"size and kernel must have the same 1 to 3 axes, got {shapes}")

    if transposed:
        axes = zip(size, kernel, strict=True)
        size = tuple((n - 1) * stride + window(k, dilation) - 2 * padding for n, k in axes)
        inputs, outputs = outputs, inputs
    x, taps = ("x".join(map(str, each)) for each in ((batch, *size, inputs), kernel))
    text = f"{x} k{taps} o{outputs} s{stride} d{dilation} p{padding} g{groups}"
    if min(size) < 1 or 0 in (case := Case.parse(text)).y:
        raise ValueError("the layer's output is empty")
    return Layer(row["name"] or text, row["family"], case, transposed)


def read(path: Path, gpu: bool) -> list[Layer]:
    header, rows = table.read(path, _REQUIRED, _DEFAULTS)
    layers = []
    for row in rows:
        try:
            layers.append(_layer(row.by_column(header), gpu))
        except ValueError as error:
            if not row.is_comment:  # a layer's name may start as one does
                raise ValueError(f"{path}, line {row.line}: {error}") from None
    return layers
