"""Draws a program from a seed: steps on one image, around convolutions, as people write them."""

import enum
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxconv


class Kind(enum.Enum):
    ordinary = enum.auto()  # normal values, with smooth functions and kinks
    whole = enum.auto()  # small whole numbers, which sit on kinks, and at the end NaN and infinity
    narrow = enum.auto()  # 16 bits, with no kink for a rounding to cross


SMOOTH = [
    jax.nn.silu,
    jax.nn.gelu,
    jax.nn.mish,
    jax.nn.elu,
    jnp.tanh,
    jax.nn.sigmoid,
    lambda x: jnp.sin(x) + 0.5 * x,
    lambda x: jax.nn.gelu(x, approximate=False),
    lambda x: x * lax.rsqrt(1 + x**2),
    lambda x: jnp.log(2 + x * x) - jnp.exp(-(x**2)),
    lambda x: jax.nn.silu(x) + 5e-3 * x,
]
KINKED = [
    jax.nn.relu,
    jax.nn.relu,
    jax.nn.relu6,
    jnp.abs,
    jnp.negative,
    lambda x: jnp.maximum(x, 0),
    lambda x: (top := jnp.maximum(1, x)) - (x == top),
    lambda x: jax.nn.leaky_relu(x, 2),
    lambda x: jnp.clip(x, -3, 2),
    lambda x: jnp.where(x < 1, 1 - x, 0),
    lambda x: x * (x > 1),
]
ROUNDINGS = [
    lambda x: jnp.ceil(x / 4),
    lambda x: jnp.floor(x / 4) * jnp.sign(x),
    lambda x: jnp.round(x / 2),
    lambda x: (x * 0.75).astype(np.int8).astype(x.dtype),
]
JOINS = [jnp.add, jnp.add, jnp.subtract, jnp.multiply]
CHOICES = [jnp.maximum, jnp.minimum, lambda a, b: jnp.where(b > 0, a, b)]
# Each takes whole numbers, and an operand that may be NaN or infinite.
HAZARDS = [
    *JOINS[1:],
    *CHOICES,
    jnp.divide,
    lambda a, b: (a - b) * jnp.isfinite(a - b),
    lambda a, b: (a + b) * (a > 0),
    lambda a, b: 1 / jax.nn.relu(a * b),
    lambda a, b: jnp.log(jnp.exp(64 * a)),
    lambda a, b: jnp.exp(64 * a) * jnp.exp(-64 * a),
    lambda a, b: jnp.sqrt(jnp.square(a * 2.0**70)),
    lambda a, b: a * 2.0**126 / (a * a + 1) / 2.0**126,
]
PADDING_MODES = ["constant"] * 5 + ["edge", "wrap", "reflect", "symmetric"]


class Program:
    """A function of `params` and an image like `x`, which gives a list of arrays.

    Each call draws the same steps again. The first one also draws the parameters.
    """

    def __init__(self, seed, for_cuda=False, pads_freely=False, growth=1):
        """lax is wrong for some of the convolutions that it makes if it `pads_freely`.

        Its image has about `growth` times the usual number of pixels.
        """
        rng = np.random.default_rng([seed, 0])
        self.seed, self.for_cuda, self.pads_freely = seed, for_cuda, pads_freely
        self.kind = Kind(rng.choice([1, 2, 3], p=[0.45, 0.45, 0.1]))
        self.dtype = (
            np.dtype(rng.choice([jnp.bfloat16, np.float16]))
            if self.kind is Kind.narrow
            else np.dtype(np.float32)
        )
        self.rank = int(rng.choice([1, 2, 2, 3]))
        self.widths = [4, 8, 12] if for_cuda else [1, 2, 3, 6, 8, 9, 16, 20, 32, 40, 64]
        longest = [24, 8, 4] if for_cuda else [160, 22, 8]
        most = round(longest[self.rank - 1] * growth ** (1 / self.rank))
        pixels = rng.integers(2, most + 1, self.rank).tolist()
        self.starts_planar = bool(rng.random() < 0.25)
        pixels.insert(0 if self.starts_planar else self.rank, int(rng.choice(self.widths)))
        self.x = self.values(rng, (int(rng.choice([1, 2, 2, 3, 4])), *pixels))
        self.params, self.scales = [], []
        count = len(jax.eval_shape(self, None, self.x))
        self.images = (0, count - 3, count - 2)  # the results that end in no sum

    def values(self, rng, shape, scale=1.0):
        if self.kind is Kind.whole:
            return rng.choice(np.float32([-1, 0, 1, 2]), shape)
        return (scale * rng.standard_normal(shape)).astype(self.dtype)

    def __call__(self, params, x):
        return self.drawing(params).run(x)

    def drawing(self, params):
        return Drawing(self, params)


class Drawing:
    """One call of a program."""

    def __init__(self, program, params):
        self.program, self.kind = program, program.kind
        self.rng = np.random.default_rng([program.seed, 1])
        self.given = None if params is None else iter(params)
        self.is_planar = program.starts_planar
        self.earlier, self.extras = [], []

    def run(self, x):
        steps = [
            *[self.layer] * 3, *[self.activation] * 3, *[self.operand_join] * 2, self.residual,
            self.normalisation, self.mask, self.total, self.crop, self.pad, self.flip,
            self.concatenation, self.transpose, self.broadcast, self.upsampling, self.twice,
            self.upsampling, self.line_filter, self.bordered_layer, self.bordered_layer,
            self.cached_layer,
            self.pooling, self.pooling, self.dense, self.loop, self.nested, self.difference,
        ]  # fmt: skip
        chosen = [self.pick(steps) for _ in range(self.rng.integers(1, 6))]
        chosen.insert(self.rng.integers(2), self.layer)
        chosen += [self.difference] * self.chance(0.15)
        chosen += [self.steady_layer] * self.chance(0.1) + [self.branches] * self.chance(0.06)
        chosen += [self.cached_layer] * (self.program.rank == 3 and self.chance(0.15))
        chosen += [self.long_run] * (self.program.seed % 20 == 3)
        chosen += [self.top_down] * (self.program.seed % 20 == 11 and not self.program.for_cuda)
        chosen += [self.quantised_layers] * (
            self.program.seed % 10 == 7 and self.kind is Kind.whole
        )
        if self.program.for_cuda and self.chance(0.6):
            blocks = [self.rows, self.rows, self.many_sums, self.pooled_layer, self.pooled_layer]
            chosen.insert(self.rng.integers(len(chosen) + 1), self.pick(blocks))
        for step in chosen:
            self.earlier.append(x)
            x = self.bounded(step(x))
        return [x, *self.extras, *self.hazards(x)]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, share):
        return bool(self.rng.random() < share)

    @property
    def channel(self):
        return 1 if self.is_planar else self.program.rank + 1

    @property
    def pixels(self):
        return tuple(axis for axis in range(1, self.program.rank + 2) if axis != self.channel)

    def some_axes(self):
        pixels, channel = self.pixels, self.channel
        return self.pick([pixels, (0, *pixels), (channel,), (channel, *pixels), pixels[:1], ()])

    def per_axis(self, on_pixels, otherwise):
        values = dict(zip(self.pixels, on_pixels, strict=True))
        return tuple(values.get(axis, otherwise) for axis in range(self.program.rank + 2))

    def bounded(self, x):
        """Whole numbers stay exact in TF32, and their products in float32."""
        return jnp.clip(x, -4, 4) if self.kind is Kind.whole and self.chance(0.6) else x

    def array(self, shape, scale=1.0, constant_share=0.15):
        """A parameter, or a constant. XLA would drop a constant that is all zeros or all ones."""
        values = self.program.values(self.rng, shape, scale)
        if self.chance(constant_share) and np.ptp(np.float32(values)) > 0:
            return values
        if self.given is not None:
            return next(self.given)
        self.program.params.append(values)
        self.program.scales.append(scale)
        return values

    def operand(self, x):
        constant = self.some_axes()
        return self.array([1 if axis in constant else size for axis, size in enumerate(x.shape)])

    # Convolutions

    def layer(self, x):
        """With what usually stands around a convolution."""
        x = self.pad(x) if self.chance(0.3) else x
        y = self.convolution(x)
        y = self.crop(y) if self.chance(0.2) else y
        if self.chance(0.5):
            y += jnp.expand_dims(self.array([y.shape[self.channel]]), (0, *self.pixels))
        y = self.crop(y) if self.chance(0.1) else y
        return self.activation(y) if self.chance(0.4) else y

    def bordered_layer(self, x):
        """Its padding repeats pixels, by `jnp.pad` or by hand, and some of that is a near miss."""
        axes = [axis for axis in self.pixels if self.chance(0.75)]
        mode, is_by_hand = self.pick(PADDING_MODES[-4:]), self.chance(0.4)
        widths = {axis: tuple(self.rng.integers(4, size=2).tolist()) for axis in axes}
        if not is_by_hand:
            x = jnp.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)], mode)
        for axis in axes * is_by_hand:
            (low, high), size = widths[axis], x.shape[axis]
            places = np.pad(np.arange(size), (low, high), self.pick(PADDING_MODES[-4:]))
            places = np.roll(places, self.chance(0.2)).tolist()
            rim = [lax.index_in_dim(x, n, axis) for n in places[:low] + places[low + size :]]
            x = jnp.concatenate([*rim[:low], x * 2 if self.chance(0.1) else x, *rim[low:]], axis)
        return self.convolution(x, unpadded=axes if self.chance(0.85) else ())

    def cached_layer(self, x):
        """Other frames stand in front of the clip, and the last ones are kept for the next."""
        time, frames = self.pixels[0], self.pick([1, 2, 2, 3])
        front = self.array([frames if axis == time else n for axis, n in enumerate(x.shape)])
        x = jnp.concatenate([front, x], time)
        if self.chance(0.5):
            self.extras.append(lax.slice_in_dim(x, -2, None, axis=time))
        return self.convolution(x, unpadded=[time] * self.chance(0.8))

    def convolution(self, x, keeps_shape=False, unpadded=(), features=None):
        program, width = self.program, x.shape[self.channel]
        features = features or (width if keeps_shape else self.pick(program.widths))
        groups = self.pick([1, 1, 1, math.gcd(width, features)])
        if self.chance(0.5 if program.for_cuda else 0.15):
            features = groups = width
        is_plain = keeps_shape or self.chance(0.4)
        taps = self.pick([1, 3, 3, 3, 2, 4, 5][: 5 if program.rank == 3 else None])
        axes = [self.geometry(x.shape[axis], taps, is_plain) for axis in self.pixels]
        for i, axis in enumerate(self.pixels):
            if axis in unpadded and x.shape[axis] > (taps - 1) * axes[i][4]:
                axes[i] = (*axes[i][:2], (0, 0), 1, axes[i][4])
        taps, strides, padding, gaps, dilation = zip(*axes, strict=True)

        order = self.pick([(*range(2, x.ndim), 1, 0)] * 2 + [tuple(range(x.ndim))])
        shape = (features, width // groups, *taps)
        w = self.array([shape[axis] for axis in order], math.prod(shape[1:]) ** -0.5, 0.25)
        kernel = tuple(np.argsort(order).tolist())
        w = jnp.flip(w, kernel[2:]) if self.chance(0.15) else w
        image = (0, self.channel, *self.pixels)
        # TF32 would take too many values across a kink.
        has_tf32 = program.for_cuda and self.kind is Kind.ordinary
        return lax.conv_general_dilated(
            x, w, strides, padding, gaps, dilation, lax.ConvDimensionNumbers(image, kernel, image),
            groups, precision="highest" if has_tf32 or self.chance(0.05) else None,
        )  # fmt: skip

    def geometry(self, size, taps, is_plain):
        """Along one axis: the taps, the stride, the padding, and the two dilations."""
        if is_plain:
            return taps, 1, ((taps - 1) // 2, taps // 2), 1, 1
        stride, gaps, dilation = (self.pick([1, 1, 1, 1, 2, 2, 3][:n]) for n in (7, 5, 6))
        gaps = gaps if size < 24 else 1
        reach, span = (taps - 1) * dilation, (size - 1) * gaps + 1
        most = reach + 2 * self.program.pads_freely
        any_padding = self.rng.integers(0, most + 1, 2).tolist()
        paddings = [
            (reach // 2, reach - reach // 2),
            (0, 0),
            (reach, 0),
            (reach, reach),
            any_padding,
        ]
        low, high = self.pick(paddings)
        return (
            taps,
            stride,
            (low, high) if span + low + high > reach else (reach, 0),
            gaps,
            dilation,
        )

    def dense(self, x):
        if self.is_planar or (self.program.for_cuda and self.kind is Kind.ordinary):
            return self.convolution(x)
        width = x.shape[-1]
        return x @ self.array((width, self.pick(self.program.widths)), width**-0.5)

    def quantised_layers(self, x):
        """They stand beside x, since no gradient passes through bytes."""
        y = jnp.moveaxis(x, self.channel, -1)
        copies = -(-self.pick([1, 1 << 14, 1 << 15]) // y.size)  # Some rules need a large image.
        y = jnp.tile(y, (copies, *[1] * (y.ndim - 1)))
        for _ in range(3):
            y = self.quantised_layer(y).astype(np.float32)
            y *= self.pick([0.25, lax.stop_gradient(self.array([y.shape[-1]])) / 8])
            y = self.activation(y) if self.chance(0.6) else y
        return x + jnp.moveaxis(jnp.clip(jnp.round(y[: len(x)]), -4, 4), -1, self.channel)

    def quantised_layer(self, x):
        rank, width = self.program.rank, x.shape[-1]
        x = x / self.pick([1, 2, np.float32(2) ** (np.arange(width) % 3)])
        x = self.pick([jnp.round, jnp.round, lambda x: jnp.round(x) + 3, jnp.floor])(x)
        if self.chance(0.4):
            x = (jnp.clip(x + 128, 0, 255).astype(np.uint8) ^ self.pick([128, 128, 129])).view(
                np.int8
            )
        else:
            x = jnp.clip(x, self.pick([-128, -127, 0]), 127).astype(np.int8)
        taps, groups = self.pick([(0, 1), (1, 1), (3, 1), (3, width)])
        w = self.array((*[taps] * rank * (taps > 0), width // groups, width)).astype(np.int8)
        if taps == 0:
            return jnp.dot(x, w, preferred_element_type=np.int32)
        pads = [(0, 0, 0), *[(taps // 2, taps // 2, 0)] * rank, (0, 0, 0)]
        zero = self.pick([0, -3, 2, 1])
        x = lax.pad(x, np.int8(zero), pads)
        if self.chance(0.4):  # lax has no bias, so only our own layers can hold a zero point's.
            excess = self.pick([zero, zero, 1]) * jnp.sum(w, range(rank + 1), np.int32)
            bias = np.arange(width, dtype=np.int32) - excess
            return jaxconv.conv(x, w, bias, padding="VALID", groups=groups)
        image, kernel = (0, rank + 1, *range(1, rank + 1)), (rank + 1, rank, *range(rank))
        return lax.conv_general_dilated(
            x, w, [1] * rank, "VALID", None, None,
            lax.ConvDimensionNumbers(image, kernel, image), groups, preferred_element_type=np.int32,
        )  # fmt: skip

    def pooling(self, x):
        extents = [min(self.pick([1, 2, 2, 3, 3]), x.shape[axis]) for axis in self.pixels]
        strides = [self.pick([1, 2, 2]) for _ in extents]
        geometry = (
            self.per_axis(extents, 1),
            self.per_axis(strides, 1),
            self.pick(["SAME", "VALID"]),
        )
        if self.kind is not Kind.narrow and self.chance(0.6):
            return lax.reduce_window(x, -np.inf, lax.max, *geometry)
        return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, *geometry) / (
            1 if self.kind is Kind.whole else 4
        )

    # Arithmetic

    def function(self):
        functions = {Kind.ordinary: SMOOTH + KINKED, Kind.whole: KINKED + ROUNDINGS[:2]}
        return self.pick(functions.get(self.kind, SMOOTH))

    def activation(self, x):
        return self.function()(x)

    def join(self, a, b):
        return self.pick(JOINS + CHOICES * (self.kind is Kind.whole))(
            *self.pick([(a, b), (a, b), (b, a)])
        )

    def operand_join(self, x):
        return self.join(x, self.operand(x))

    def residual(self, x):
        alike = [each for each in self.earlier[:-1] if each.shape == x.shape]
        return self.join(self.pick(alike), x) if alike else self.convolution(x, True) + x

    def normalisation(self, x):
        shape, axes, channel = x.shape, self.some_axes() or self.pixels, self.channel
        if shape[channel] % 2 == 0 and self.chance(0.3):  # in two groups
            x = x.reshape(*shape[:channel], 2, -1, *shape[channel + 1 :])
            axes = tuple(axis for axis in range(1, x.ndim) if axis != channel)
        if self.kind is Kind.whole:
            return (x - jnp.sign(x.sum(axes, keepdims=True))).reshape(shape)
        wide = jax.nn.standardize(x.astype(np.float32), axes, epsilon=1.0)
        return wide.astype(x.dtype).reshape(shape)

    def mask(self, x):
        truths = self.operand(x) > 0
        return x * truths if self.chance(0.6) else jnp.where(truths, x, 0)

    def total(self, x):
        term, axes = self.operand_join(x) if self.chance(0.6) else x, self.some_axes()
        is_max = self.kind is not Kind.narrow and self.chance(0.25)
        if not is_max and len(axes) > 1 and self.chance(0.3):  # in two steps
            term = term.sum(axes[0], np.float32, keepdims=True)
        self.extras.append(term.max(axes) if is_max else term.sum(axes, np.float32))
        return x

    def difference(self, x):
        """The least distance from the maximum is exactly zero."""
        z = lax.stop_gradient(
            self.activation(x) if self.kind is Kind.whole else self.pick(SMOOTH)(x)
        )
        self.extras.append(jnp.sign((z.max(self.pixels, keepdims=True) - z).min(self.pixels)))
        return x

    def twice(self, x):
        """The same work is written two times, and goes on in two ways."""
        w = self.array(
            (x.shape[self.channel],) * 2 + (1,) * self.program.rank, x.shape[self.channel] ** -0.5
        )
        image, function = (0, self.channel, *self.pixels), self.function()
        numbers = lax.ConvDimensionNumbers(image, tuple(range(x.ndim)), image)
        ones = (1,) * self.program.rank
        a, b = (
            function(
                lax.conv_general_dilated(
                    x, w, ones, "VALID", None, None, numbers, precision="highest"
                )
            )
            for _ in range(2)
        )
        return self.join(self.activation(a), b * self.pick([0.0, -0.0, 2.0]))

    def branches(self, x):
        """Several values of one image, each of which goes to a loop of XLA's."""
        values = [self.function()(x + n) for n in range(self.pick([2, 3, 5]))]
        self.extras.append(jnp.concatenate([jnp.flip(each, self.pixels) for each in values]))
        return x

    def long_run(self, x):
        for _ in range(0 if self.kind is Kind.narrow else 40):
            x = -(x - 1)
        return x

    def hazards(self, x):
        """They come last, where no convolution's padding, which XLA multiplies, will meet them."""
        if self.kind is not Kind.whole:
            return []
        x = lax.stop_gradient(x)
        plain = lax.stop_gradient(self.operand(x))
        special = self.rng.choice(np.float32([np.inf, -np.inf, np.nan, -0.0]), plain.shape)
        is_special = self.rng.random(plain.shape) < 0.1
        # XLA would fold a constant operand, which may come before it takes a mask as a choice.
        operand = jnp.where(is_special & ~is_special.all(), special, plain)
        a = self.pick(HAZARDS + HAZARDS[-5:])(jnp.clip(x, -3, 3), operand)
        b = self.pick(KINKED + ROUNDINGS)(self.pick(JOINS[1:] + CHOICES)(x, operand))
        return [a, b, jnp.round(b).sum(self.some_axes())]

    # What only a generated CUDA kernel fuses, or cannot

    def rows(self, x):
        """A layer's sums over its channels, which meet the image again or are kept."""
        y, channel = self.bounded(self.dense(x)), self.channel
        for _ in range(self.pick([1, 2, 2])):
            total = (self.operand_join(y) if self.chance(0.4) else y).sum(channel, np.float32)
            total = self.activation(total / 4) if self.chance(0.6) else total
            self.extras += [total] * self.chance(0.3)
            y = self.bounded(self.join(y, jnp.expand_dims(total, channel).astype(y.dtype)))
        return y

    def many_sums(self, x):
        y = self.bounded(self.convolution(x))
        self.extras += [
            (y * (n + y)).sum(self.pixels, np.float32) for n in range(self.pick([8, 10]))
        ]
        return y

    def pooled_layer(self, x):
        y = self.bounded(self.convolution(x))
        y = y * jnp.sign(y.sum(self.pixels, keepdims=True)) + self.operand(y)
        return self.pooling(self.activation(y))

    # Moves

    def pad(self, x):
        mode, is_even = self.pick(PADDING_MODES), self.chance(0.4)
        widths = [
            [self.rng.integers(3)] * 2 if is_even else self.rng.integers(3, size=2)
            for _ in self.pixels
        ]
        value = {"constant_values": self.pick([0, 0, 0, 1])} if mode == "constant" else {}
        padded = jnp.pad(
            x, self.per_axis([tuple(map(int, each)) for each in widths], (0, 0)), mode, **value
        )
        return padded.reshape(1, *padded.shape)[0] if self.chance(0.15) else padded

    def crop(self, x):
        def part(size):
            low, high = sorted(self.rng.integers(0, size, 2).tolist())
            return self.pick([
                slice(None), slice(max(size - 2, 1)), slice(size - 1, size), slice(low, high + 1),
                slice(min(1, size - 1), None), slice(0, None, 2),
            ])  # fmt: skip

        parts = self.per_axis([part(x.shape[axis]) for axis in self.pixels], slice(None))
        return lax.slice(x, *zip(*map(slice.indices, parts, x.shape), strict=True))

    def flip(self, x):
        return jnp.flip(x, self.some_axes())

    def concatenation(self, x):
        axis = self.pick([self.channel, self.channel, self.pixels[0]])
        if x.size > 20_000:
            return x
        return jnp.concatenate(self.pick([(x, self.activation(x)), (self.activation(x), x)]), axis)

    def transpose(self, x):
        if self.chance(0.5):
            source, self.is_planar = self.channel, not self.is_planar
            self.earlier.clear()
            return jnp.moveaxis(x, source, self.channel)
        moved = x.swapaxes(*self.rng.choice(x.ndim, 2, replace=False).tolist())
        return self.join(x, moved.reshape(x.shape))

    def broadcast(self, x):
        """Its operand's axes may come in any order, though JAX then cannot differentiate it."""
        axes = self.rng.permutation(x.ndim)[: self.rng.integers(x.ndim - 1, x.ndim + 1)].tolist()
        operand = lax.stop_gradient(self.array([x.shape[axis] for axis in axes]))
        return self.join(x, lax.broadcast_in_dim(operand, x.shape, axes))

    def upsampling(self, x):
        """Mostly before a layer."""
        factors = [self.pick([1, 2, 2, 3]) for _ in self.pixels]
        if x.size * math.prod(factors) > 60_000:
            return x
        x = self.upsampled(x, factors)
        return self.convolution(x, self.chance(0.4)) if self.chance(0.8) else x

    def top_down(self, x):
        """As in a detector, a coarse layer's features are upsampled and joined to finer ones."""
        factors = [self.pick([1, 2, 2, 3]) for _ in self.pixels]
        if x.size // x.shape[self.channel] * math.prod(factors) > 3000:
            return x
        coarse = self.upsampled(self.convolution(x, keeps_shape=True, features=32), factors)
        fine = self.convolution(self.array(coarse.shape, constant_share=0), keeps_shape=True)
        parts = self.pick([(coarse, fine), (fine, coarse)])
        return self.convolution(jnp.concatenate(parts, self.channel))

    def upsampled(self, x, factors):
        """By the nearest neighbour, in one of the usual spellings."""
        counts = self.per_axis(factors, 1)
        shape = tuple(np.multiply(x.shape, counts).tolist())
        spelling = self.pick(["resize", "repeat", "broadcast", "tile", "shifted"])
        if spelling == "resize":
            x = jax.image.resize(x, shape, "nearest")
        elif spelling == "broadcast":
            spread = jnp.expand_dims(x, range(1, 2 * x.ndim, 2))
            x = jnp.broadcast_to(spread, np.transpose([x.shape, counts]).ravel()).reshape(shape)
        else:
            for axis, factor in zip(self.pixels, factors, strict=True):
                # The last two spellings are near misses, which must not be folded.
                places = np.arange(shape[axis])
                indices = {"tile": places % x.shape[axis], "shifted": np.roll(places // factor, 1)}
                x = (
                    x.repeat(factor, axis)
                    if spelling == "repeat"
                    else x.take(indices[spelling], axis, mode="clip")
                )
        return x

    def line_filter(self, x):
        """Along one axis and then perhaps others, as image libraries write it."""
        axis, w = self.pick(self.pixels), self.array([self.pick([2, 3, 5])], 0.5)
        lines = jnp.moveaxis(x, axis, -1)
        mode = self.pick(["same", "valid", "full"]) if x.shape[axis] >= len(w) else "full"
        precision = "highest" if self.program.for_cuda else None
        filtered = jax.vmap(lambda line: jnp.convolve(line, w, mode, precision=precision))
        y = filtered(lines.reshape(-1, x.shape[axis]))
        y = jnp.moveaxis(y.reshape(*lines.shape[:-1], -1), -1, axis)
        return self.line_filter(self.bounded(y)) if self.chance(0.3) else y

    # Control flow

    def loop(self, x):
        step, turns = self.block(x), self.pick([1, 2, 3, 3])
        return lax.scan(lambda x, _: (step(x), None), x, length=turns)[0]

    def steady_layer(self, x):
        """A layer of an image that does not change: a constant, or one from outside a loop."""
        first, second, image = self.block(x), self.block(x), self.array(x.shape, constant_share=0.6)

        def step(x):
            steady = first(image)
            return second(x) + steady - first(steady)

        if turns := self.pick([0, 1, 3, 3]):
            return lax.scan(lambda x, _: (step(x), None), x, length=turns)[0]
        return step(x)

    def nested(self, x):
        step = self.block(x)
        return self.pick([
            jax.jit(step), jax.checkpoint(step),
            lambda x: lax.cond(jnp.array(x.size % 3 > 0), step, jnp.negative, x),
        ])(x)  # fmt: skip

    def block(self, x):
        """A layer that keeps the shape, with all that it needs drawn outside it."""
        convolution = jax.make_jaxpr(lambda x: self.convolution(x, True))(x)
        function = self.function()
        clip = (lambda y: jnp.clip(y, -2, 2)) if self.kind is Kind.whole else (lambda y: y)
        return lambda x: clip(
            function(*jax.core.eval_jaxpr(convolution.jaxpr, convolution.consts, x))
        )
