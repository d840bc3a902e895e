"""Trains a small causal model on packed sequences, and then decodes with it a step at a time.

Each sequence counts up from some number in steps of its own size, modulo 16. Rows hold several
sequences end to end, and the segment ids keep the filters from looking across their borders.
"""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import jaxconv.nnx

TOKENS, WIDTH, ROWS, LENGTH = 16, 128, 16, 64


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(TOKENS, WIDTH, rngs=rngs)
        self.conv = jaxconv.nnx.CausalConv(
            WIDTH, WIDTH, 4, feature_group_count=WIDTH, activation="silu", rngs=rngs
        )
        self.hidden = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.logits = nnx.Linear(WIDTH, TOKENS, rngs=rngs)

    def __call__(self, tokens: Array, ids: Array | None = None, decode: bool = False) -> Array:
        mixed = self.conv(self.embed(tokens) * WIDTH**0.5, ids, decode=decode)
        return self.logits(nnx.relu(self.hidden(mixed)))


def packed(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tokens, the token that follows each in its own sequence, and the segment ids."""
    ids = np.cumsum(rng.random((ROWS, LENGTH)) < 0.15, axis=1)
    start, step = np.take_along_axis(rng.integers(TOKENS, size=(2, ROWS, LENGTH + 1)), ids[None], 2)
    tokens = start + step * np.arange(LENGTH)
    return tokens % TOKENS, (tokens + step) % TOKENS, ids


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, *batch: Array) -> Array:
    tokens, targets, ids = batch

    def loss(model: Model) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens, ids), targets).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


@nnx.jit
def next_token(model: Model, tokens: Array) -> Array:
    return model(tokens, decode=True)[:, -1:].argmax(-1)


def continued(model: Model, prompt: list[int], count: int) -> list[int]:
    model.conv.init_cache((1, 1, WIDTH))
    tokens, decoded = jnp.array([prompt]), []
    for _ in range(count):  # the whole prompt at first, and then one step at a time
        tokens = next_token(model, tokens)
        decoded.append(tokens.item())
    return decoded


def main() -> None:
    model, rng = Model(nnx.Rngs(0)), np.random.default_rng(0)
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    for step in range(301):
        loss = train_step(model, optimizer, *packed(rng))
        if step % 100 == 0:
            print(f"step {step}: loss {loss:.3f}")
    for prompt in ([1, 3], [15, 14, 13]):
        print(prompt, "goes on with", continued(model, prompt, 6))


if __name__ == "__main__":
    main()
