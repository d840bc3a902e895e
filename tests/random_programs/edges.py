"""Draws single operations near the limits of choice.py."""

import jax
import jax.numpy as jnp
import numpy as np
from generator import Drawing, Kind, Program
from jax import lax


class EdgeProgram(Program):
    """One convolution or pooling, alone or in a loop, at sizes where XLA may be the faster."""

    def __init__(self, seed):
        rng = np.random.default_rng([seed, 0])
        self.seed, self.for_cuda, self.pads_freely = seed, False, False
        self.kind, self.dtype, self.rank = Kind.whole, np.dtype(np.float32), 1
        self.starts_planar = bool(rng.random() < 0.5)
        length = int(np.exp(rng.uniform(np.log(4), np.log(6000))))
        width = int(rng.choice([1, 1, 2, 3, 4, 8, 9, 16, 33, 64][: 6 if length > 1500 else None]))
        batch = int(rng.choice([1, 1, 2, 8][: 3 if length > 1500 else None]))
        batch = max(32 * batch, 72) if length < 24 and rng.random() < 0.5 else batch
        self.x = self.values(
            rng, (batch, width, length) if self.starts_planar else (batch, length, width)
        )
        self.params, self.scales = [], []
        self.images = (0,)
        jax.eval_shape(self, None, self.x)

    def drawing(self, params):
        return EdgeDrawing(self, params)


class EdgeDrawing(Drawing):
    def run(self, x):
        step = self.filter(x) if self.chance(0.55) else self.window(x)
        if self.chance(0.35):
            return [lax.scan(lambda _, x: (None, step(x)), None, jnp.stack([x, -x]))[1]]
        y = step(x)
        results = [y, *[jnp.square(y[:, ::-1]).sum(self.channel)] * self.chance(0.3)]
        if self.chance(0.5):
            results.append(y.sum(self.pixels))
        if not self.is_planar and self.chance(0.3):  # a dense layer on few rows
            matrix = self.array((y.shape[-1], self.pick([4, 2100])), constant_share=0)
            results.append(y[:1, : self.pick([8, 30])] @ matrix)
        if not self.is_planar:  # a classifier's last layer
            rows = self.pick([1, 1, 2, 5])
            inputs, outputs = self.pick([(40, 3300), (40, 3300), (1900, 70), (3000, 45), (40, 70)])
            matrix = self.array((inputs, outputs), constant_share=0)
            flat = y.ravel()[: rows * inputs]
            flat = jnp.pad(flat, (0, rows * inputs - flat.size), constant_values=1)
            results.append(flat.reshape(rows, inputs) @ matrix)
        if not self.is_planar and self.chance(0.5):
            results.append(self.branches(x))
        if self.chance(0.04):
            results.append(self.narrow_product(x))
        return results

    def narrow_product(self, x):
        """On a long signal that repeats the start of x."""
        start = jnp.pad(x.ravel()[:4], (0, 4 - min(x.size, 4)))
        signal = jnp.broadcast_to(start, (1, self.pick([1 << 15, 33000]), 4))
        w, numbers = self.array((1, 4, 8), constant_share=0), ("NWC", "WIO", "NWC")
        return lax.conv_general_dilated(signal, w, (1,), "VALID", dimension_numbers=numbers)

    def branches(self, x):
        def layer(x, features):
            w = self.array((3, x.shape[-1], features), constant_share=0)
            numbers = ("NWC", "WIO", "NWC")
            return lax.conv_general_dilated(x, w, (1,), "SAME", dimension_numbers=numbers)

        parts = [layer(x, self.pick([12, 16, 16, 35])) for _ in range(2)]
        return layer(jnp.concatenate(parts, -1), 2)

    def filter(self, x):
        width, length = x.shape[self.channel], x.shape[self.pixels[0]]
        taps = self.pick([1, 1, 2, 3, 9, max(length - self.pick([0, 3, 9, 40]), 1)])
        groups, features = self.pick([(1, 1), (1, 2), (1, 9), (1, 48), (1, width), (width, width)])
        w = self.array((min(taps, length), width // groups, features), constant_share=0)
        image = (0, self.channel, *self.pixels)
        numbers = lax.ConvDimensionNumbers(image, (2, 1, 0), image)
        return lambda x: lax.conv_general_dilated(x, w, (1,), "VALID", None, None, numbers, groups)

    def window(self, x):
        length = x.shape[self.pixels[0]]
        extent = min(self.pick([2, 3, 4, 5, 6, 7, 12, length]), length)
        geometry = (
            self.per_axis([extent], 1),
            self.per_axis([self.pick([1, 1, 2, 6, 7, extent])], 1),
        )
        start, reduce = self.pick([(-np.inf, lax.max), (0.0, lax.add)])
        return lambda x: lax.reduce_window(x, start, reduce, *geometry, "VALID")
