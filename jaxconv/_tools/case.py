"""A problem as a one-line string: a test's id, a row of `check` and `bench`, and a bug report.

    "2x9x7x16 k3x2 o24 s2 d1x2 p1,0:2 g2 flip reflect"

x's shape comes first. k is the kernel, o the output channels (by default as many as x has), s the
stride, d the dilation and g the groups. p is a name, or per axis an int or low:high (by default 0).
The padding mode is a name, or one per axis with commas between them.
"""

import dataclasses
import zlib
from typing import Any

import numpy as np

from jaxconv._core.problem import Pads, Shape
from jaxconv._tools import reference


@dataclasses.dataclass(frozen=True)
class Case:
    text: str
    x: Shape
    w: Shape
    y: Shape
    padding: str | Pads
    geometry: reference.Geometry

    @classmethod
    def parse(cls, text: str) -> "Case":
        try:
            return cls(text, *_parts(text))
        except ValueError as error:
            raise ValueError(
                f"{text!r} is not a problem such as '2x9x7x16 k3 o24 s2 p1': {error}"
            ) from None

    @property
    def rank(self) -> int:
        return len(self.w) - 2

    @property
    def options(self) -> dict[str, Any]:
        options = vars(self.geometry) | {"padding": self.padding}
        del options["pads"]
        return options

    def integers(self, dtype: Any = np.float32) -> list[np.ndarray]:
        """x, w and dy. Zero is left out, so that every term counts."""
        rng = np.random.default_rng(zlib.crc32(self.text.encode()))
        values = [-3, -2, -1, 1, 2, 3]
        return [rng.choice(values, shape).astype(dtype) for shape in (self.x, self.w, self.y)]

    def floats(self, dtype: Any = np.float32) -> list[np.ndarray]:
        rng = np.random.default_rng(zlib.crc32(self.text.encode()))
        return [rng.standard_normal(shape).astype(dtype) for shape in (self.x, self.w, self.y)]

    def expected(self, x: Any, w: Any, dy: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """y, dx and dw."""
        return (
            reference.fprop(x, w, self.geometry),
            reference.dgrad(dy, w, self.x, self.geometry),
            reference.wgrad(x, dy, self.w, self.geometry),
        )


def _parts(text: str) -> tuple[Shape, Shape, Shape, str | Pads, reference.Geometry]:
    shape, *words = text.split()
    x = tuple(map(int, shape.split("x")))
    rank = len(x) - 2
    known_modes = {"zeros", *reference.NUMPY_MODES}
    modes = next((word for word in words if set(word.split(",")) <= known_modes), "zeros")
    fields = {word[0]: word[1:] for word in words if word not in (modes, "flip")}
    if rank < 0 or min(x) < 0:
        raise ValueError("x needs a batch and channels, and no negative extent")
    if unknown := fields.keys() - set("kosdgp"):
        raise ValueError(f"no word starts with {min(unknown)!r}")

    def per_axis(value: str, separator: str = "x") -> list[str]:
        entries = value.split(separator)
        if len(entries) not in (1, rank):
            raise ValueError(f"{value!r} must have one entry, or one for each of {rank} axes")
        return entries * rank if len(entries) == 1 else entries

    kernel, stride, dilation = (tuple(map(int, per_axis(fields.get(f, "1")))) for f in "ksd")
    groups, outputs = int(fields.get("g", 1)), int(fields.get("o", x[-1]))
    if min((*kernel, *stride, *dilation, groups, outputs + 1)) < 1:
        raise ValueError("k, s, d and g must be at least 1, and o at least 0")
    if x[-1] % groups or outputs % groups:
        raise ValueError("groups must divide the channels")
    name = fields.get("p", "0")
    if is_named := name in ("SAME", "SAME_LOWER", "VALID", "CAUSAL"):
        pads = tuple(
            reference.named_pads(name, size, (k - 1) * d + 1, s)
            for size, k, s, d in zip(x[1:-1], kernel, stride, dilation, strict=True)
        )
    else:
        ends = [entry.split(":", 1) for entry in per_axis(name, ",")]
        pads = tuple((int(pair[0]), int(pair[-1])) for pair in ends)
    mode = tuple(per_axis(modes, ",")) if "," in modes else modes
    geometry = reference.Geometry(stride, dilation, pads, groups, mode, "flip" in words)
    y = (x[0], *reference.output_sizes(x[1:-1], kernel, geometry), outputs)
    return x, (*kernel, x[-1] // groups, outputs), y, name if is_named else pads, geometry
