"""Layers of real networks, read from a CSV file."""

import csv
import dataclasses
import math
from pathlib import Path

from jaxconv._core.problem import window
from jaxconv._tools.case import Case

DEFAULT_FILE = Path(__file__).with_name("layers.csv")


@dataclasses.dataclass(frozen=True)
class Layer:
    """A transposed layer is held as the convolution whose adjoint it is, so its input is `y`."""

    name: str
    family: str
    case: Case
    transposed: bool = False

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
    def flops(self) -> int:
        """Of one pass."""
        return 2 * math.prod(self.case.y[:-1]) * math.prod(self.case.w)

    @property
    def elements(self) -> int:
        return sum(map(math.prod, (self.case.x, self.case.w, self.case.y)))


def _layer(row: dict[str, str], gpu: bool) -> Layer:
    size, kernel = (tuple(map(int, row[key].split("x"))) for key in ("size", "kernel"))
    keys = ("gpu_batch" if gpu else "batch", "in_channels", "out_channels")
    batch, inputs, outputs = (int(row[key]) for key in keys)
    keys = ("stride", "dilation", "groups")
    stride, dilation, groups = (int(row[key]) for key in keys)
    padding, transposed = int(row["padding"]), bool(int(row["transposed"]))
    if min(batch, inputs, outputs, stride, dilation, groups, *size, *kernel) < 1 or padding < 0:
        raise ValueError("padding must be at least 0, and the other numbers at least 1")
    if inputs % groups or outputs % groups or len(size) != len(kernel) or len(size) > 3:
        raise ValueError("groups must divide the channels, and size and kernel have 1 to 3 axes")

    if transposed:
        axes = zip(size, kernel, strict=True)
        size = tuple((n - 1) * stride + window(k, dilation) - 2 * padding for n, k in axes)
        inputs, outputs = outputs, inputs
    x, taps = ("x".join(map(str, each)) for each in ((batch, *size, inputs), kernel))
    text = f"{x} k{taps} o{outputs} s{stride} d{dilation} p{padding} g{groups}"
    if min(size) < 1 or 0 in (case := Case.parse(text)).y:
        raise ValueError("the layer's output is empty")
    return Layer(row["name"], row["family"], case, transposed)


def read(path: Path, gpu: bool) -> list[Layer]:
    layers = []
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = csv.DictReader(file, restval="")
        for row in rows:
            try:
                layers.append(_layer(row, gpu))
            except KeyError as error:
                raise ValueError(f"{path} has no column {error}") from None
            except ValueError as error:
                raise ValueError(f"{path}, line {rows.line_num}: {error}") from None
    return layers
