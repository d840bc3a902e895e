"""Ragged problems on small integers, and their exact results from NumPy."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from jaxconv._problem import Shape, window


@dataclasses.dataclass(frozen=True)
class Example:
    x: Shape
    w: Shape
    stride: int = 1
    dilation: int = 1
    padding: int = 1
    flip: bool = False
    activation: str = "relu"  # where it runs with an epilogue

    @property
    def options(self) -> dict[str, Any]:
        geometry = {"stride": self.stride, "dilation": self.dilation, "padding": self.padding}
        return geometry | {"groups": self.x[-1] // self.w[-2], "flip": self.flip}

    @property
    def y(self) -> Shape:
        sizes = (
            (size + 2 * self.padding - window(kernel, self.dilation)) // self.stride + 1
            for size, kernel in zip(self.x[1:-1], self.w[:-2], strict=True)
        )
        return (self.x[0], *sizes, self.w[-1])

    def operands(self) -> dict[str, np.ndarray]:
        """None is zero, so that every term counts."""
        rng = np.random.default_rng(0)
        return {name: rng.choice([-2.0, -1.0, 1.0, 2.0], getattr(self, name)) for name in "xwy"}

    def results(self) -> dict[str, np.ndarray]:
        """y from (x, w), x's gradient from (y, w), and w's from (x, y)."""
        operands = self.operands()
        groups, pad = self.options["groups"], self.padding
        x = np.pad(operands["x"], [(0, 0), *[(pad, pad)] * (len(self.x) - 2), (0, 0)])
        x = x.reshape(*x.shape[:-1], groups, -1)
        w, dy = (operands[name].reshape(*getattr(self, name)[:-1], groups, -1) for name in "wy")
        dx, dw, y = map(np.zeros_like, (x, w, dy))
        for window_tap in itertools.product(*map(range, self.w[:-2])):
            tap = tuple(-1 - t for t in window_tap) if self.flip else window_tap
            pixels = [slice(None)] + [
                slice(t * self.dilation, t * self.dilation + size * self.stride, self.stride)
                for t, size in zip(window_tap, self.y[1:-1], strict=True)
            ]
            seen = x[*pixels]
            y += np.einsum("...gc,cgk->...gk", seen, w[tap])
            dx[*pixels] += np.einsum("...gk,cgk->...gc", dy, w[tap])
            flat = (each.reshape(-1, *each.shape[-2:]) for each in (seen, dy))
            dw[tap] = np.einsum("pgc,pgk->cgk", *flat)
        inside = dx[:, *(slice(pad, pad + size) for size in self.x[1:-1])]
        return {"x": inside.reshape(self.x), "w": dw.reshape(self.w), "y": y.reshape(self.y)}


# Between them they launch every kernel, and reach every width of access and ragged edge.
EXAMPLES = [
    Example((2, 13, 11, 72), (3, 3, 72, 136), activation="gelu"),
    Example((3, 14, 9, 19), (3, 2, 19, 35), stride=2, flip=True),
    Example((1, 5, 6, 7, 12), (3, 3, 3, 6, 20), dilation=2, padding=2, activation="silu"),
    Example((2, 9, 43, 3), (5, 5, 3, 2), padding=2),
    Example((3, 157, 1), (7, 1, 1), padding=3, activation="silu"),
    Example((1, 5, 4, 5, 6, 3), (2, 2, 1, 3, 3, 5), stride=2),
    # wgmma's gathers of one and of three axes, and wide columns for the mma halo kernels.
    Example((2, 5, 7, 6, 16), (3, 2, 3, 16, 64), stride=2, flip=True, activation="silu"),
    Example((2, 90, 32), (4, 32, 24), stride=2, dilation=3, padding=2),
    # Depthwise layers and narrow groups, for each set of channels that a thread can take.
    Example((2, 11, 19, 36), (3, 5, 1, 36), stride=2, padding=2, activation="gelu"),
    Example((1, 12, 21, 24), (3, 11, 1, 24), dilation=2, padding=5, flip=True),
    Example((2, 37, 6), (4, 1, 6)),
    Example((1, 9, 10, 40), (3, 3, 4, 40), activation="gelu"),
    Example((2, 8, 9, 3), (3, 3, 1, 12)),
    Example((2, 8, 9, 6), (2, 3, 2, 6), flip=True),
    Example((1, 10, 9, 12), (3, 2, 4, 3)),
    # On 132 multiprocessors, wgmma's blocks get three tiles each: of pixels, and then of filters.
    Example((1, 70_000, 8), (3, 8, 8)),
    Example((1, 70, 2160), (1, 8, 2160), padding=0),
]
