"""Blocks of Flax layers, from the names of their steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from programs import normal

from jaxconv._core import epilogue


def perturbed(tree):
    leaves, structure = jax.tree.flatten(tree)
    noise = normal(1, *(each.shape for each in leaves))
    return structure.unflatten(
        [1 + jnp.tanh(each) / 2 if each.ndim == 1 else each / 4 for each in noise]
    )


NORMS = {
    "batch": lambda **o: linen.BatchNorm(use_running_average=False, **o),
    "batch_two_pass": lambda **o: linen.BatchNorm(
        False, use_fast_variance=False, use_bias=False, **o
    ),
    "running": lambda **o: linen.BatchNorm(use_running_average=True, **o),
    "group": lambda **o: linen.GroupNorm(2, **o),
    "instance": linen.InstanceNorm,
    "layer": linen.LayerNorm,
    "layer_two_pass": lambda **o: linen.LayerNorm(use_fast_variance=False, use_scale=False, **o),
    "rms": linen.RMSNorm,
}


ACTIVATIONS = epilogue.ACTIVATIONS | {
    name: getattr(jax.nn, name) for name in ("elu", "mish", "tanh", "sigmoid", "selu", "softplus")
}
JOINS = {
    "residual": lambda _, x, y: y + x,
    "gate": lambda _, x, y: jnp.tanh(y) * jax.nn.sigmoid(x),
    "prelu": lambda _, x, y: linen.PReLU(negative_slope_init=0.2)(y),
    "snake": lambda _, x, y: y + jnp.sin(3 * y) ** 2 / 3,
    "dropout": lambda _, x, y: linen.Dropout(0.3, deterministic=False)(y, rng=jax.random.key(0)),
    "by_sample": lambda _, x, y: y * x[:, :1, :1],
    "by_pixel": lambda _, x, y: y * x[..., :1],
}


class Block(linen.Module):
    steps: tuple
    dtype: object = None
    layers: object = linen
    groups: int = 1

    @linen.compact
    def __call__(self, x):
        y = x
        for step in self.steps:
            if step in ("conv", "biased"):
                options = {"use_bias": step == "biased", "dtype": self.dtype}
                options["feature_group_count"] = self.groups
                y = self.layers.Conv(x.shape[-1], (3,) * (x.ndim - 2), **options)(y)
            elif step == "pool":
                y = linen.max_pool(y, (3,) * (x.ndim - 2), (2,) * (x.ndim - 2), "SAME")
            elif step in NORMS:
                y = NORMS[step](dtype=self.dtype)(y)
            elif step in JOINS:
                y = JOINS[step](self, x, y)
            else:
                y = ACTIVATIONS[step](y)
        return y


def block(*steps, shape=(3, 5, 6, 20), dtype=np.float32, **options):
    """A function of the variables and x, and those two."""
    model, (x,) = Block(steps, dtype, **options), normal(0, shape)
    variables = perturbed(jax.eval_shape(model.init, jax.random.key(0), x))
    return functools.partial(model.apply, mutable="batch_stats"), variables, x.astype(dtype)
