"""Problems as one-line strings, which are also their test ids.

    "2x9x7x16 k3x2 o24 s2 d1x2 p1,0:2 g2 flip reflect"

x's shape comes first. k is the kernel, o the output channels (by default as many as x has), s the
stride, d the dilation and g the groups. p is a name, or per axis an int or low:high (by default 0).
"""

import dataclasses
import zlib

import numpy as np
import reference


@dataclasses.dataclass(frozen=True)
class Case:
    text: str
    x: tuple
    w: tuple
    y: tuple
    padding: object
    geometry: reference.Geometry

    @classmethod
    def parse(cls, text):
        shape, *words = text.split()
        x = tuple(map(int, shape.split("x")))
        rank = len(x) - 2
        mode = next((word for word in words if word in reference.NUMPY_MODES), "zeros")
        fields = {word[0]: word[1:] for word in words if word not in (mode, "flip")}
        assert set(fields) <= set("kosdgp"), text

        def per_axis(value, separator="x"):
            entries = value.split(separator)
            return entries * rank if len(entries) == 1 else entries

        kernel, stride, dilation = (tuple(map(int, per_axis(fields.get(f, "1")))) for f in "ksd")
        groups, outputs = int(fields.get("g", 1)), int(fields.get("o", x[-1]))
        padding = fields.get("p", "0")
        if padding.isupper():
            pads = tuple(
                reference.named_pads(padding, size, (k - 1) * d + 1, s)
                for size, k, s, d in zip(x[1:-1], kernel, stride, dilation, strict=True)
            )
        else:
            ends = [entry.split(":") for entry in per_axis(padding, ",")]
            padding = pads = tuple((int(pair[0]), int(pair[-1])) for pair in ends)
        geometry = reference.Geometry(stride, dilation, pads, groups, mode, "flip" in words)
        y = (x[0], *reference.output_sizes(x[1:-1], kernel, geometry), outputs)
        return cls(text, x, (*kernel, x[-1] // groups, outputs), y, padding, geometry)

    @property
    def options(self):
        options = dataclasses.asdict(self.geometry) | {"padding": self.padding}
        del options["pads"]
        return options

    def integers(self, dtype=np.float32):
        """x, w and dy. Zero is left out, so that every term counts."""
        rng = np.random.default_rng(zlib.crc32(self.text.encode()))
        values = [-3, -2, -1, 1, 2, 3]
        return [rng.choice(values, shape).astype(dtype) for shape in (self.x, self.w, self.y)]

    def floats(self, dtype=np.float32):
        rng = np.random.default_rng(zlib.crc32(self.text.encode()))
        return [rng.standard_normal(shape).astype(dtype) for shape in (self.x, self.w, self.y)]

    def expected(self, x, w, dy):
        """y, dx and dw."""
        return (
            reference.fprop(x, w, self.geometry),
            reference.dgrad(dy, w, self.x, self.geometry),
            reference.wgrad(x, dy, self.w, self.geometry),
        )


def random_case(seed):
    rng = np.random.default_rng(seed)
    rank = rng.choice([1, 2, 2, 3])

    def draw(choices):
        return rng.choice(choices, rank)

    def text(values):
        return "x".join(map(str, values))

    sizes = rng.integers(1, {1: 200, 2: 24, 3: 9}[rank], rank)
    channels = [1, 1, 2, 3, 4, 7, 8, 16, 17, 24, 33, 64, 70, 130]
    groups = rng.choice([1, 1, 1, 2, 3, 8, 19, 40])
    inputs, outputs = groups * rng.choice([c for c in channels if c * groups < 200], 2)
    mode = rng.choice(["", "", "", "", "", *reference.NUMPY_MODES])
    pads = ",".join(
        f"{rng.integers(-(size // 3), 5)}:{rng.integers(-(size // 3), 5)}" for size in sizes
    )
    return (
        f"{text([rng.integers(1, 4), *sizes, inputs])} k{text(draw([1, 2, 3, 3, 4, 5]))} "
        f"o{outputs} s{text(draw([1, 1, 1, 2, 2, 3, 5]))} d{text(draw([1, 1, 1, 2, 3]))} g{groups} "
        f"p{rng.choice([pads, pads, 'SAME', 'SAME_LOWER', 'CAUSAL', '0'])} "
        f"{rng.choice(['', 'flip'])} {mode}"
    ).strip()
