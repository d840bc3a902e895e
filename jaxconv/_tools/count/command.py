"""Compiles the benchmark's models in stock JAX and under `enable`, and prints what they do."""

import argparse
import importlib.util
import json
import logging
import statistics
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv._rewrite import hook
from jaxconv._tools.bench.models.networks import FAMILIES, MODES, NETWORKS, chosen
from jaxconv._tools.count import card, products, traffic

_COLUMNS = {
    "launches": ("launches", 1),
    "products": ("billion products", 1e9),
    "convolution_bytes": ("convolutions' GB", 1e9),
    "other_bytes": ("other GB", 1e9),
    "temporary_bytes": ("temporary GB", 1e9),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join((*NETWORKS, *MODES))} (default: the first six)"
    )
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--batch", type=int, help="of each card (default: one that fills it)")
    parser.add_argument("--cards", type=int, default=1, help="that share the batch (default: 1)")
    parser.add_argument(
        "--algorithm",
        default="native",
        choices=["native", "auto"],
        help="for enable; with no card to measure on, auto leaves most layers to cuDNN",
    )
    parser.add_argument("--json", type=Path, help="also write the counts to this file")


def counts(name: str, mode: str, dtype: str, batch: int | None, cards: int) -> dict[str, int]:
    from jaxconv._tools.bench.models import in_flax

    network = NETWORKS[name]
    shape = network.shape(cards * (batch or network.gpu_batch))
    images = jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
    function, state = in_flax.program(network, images, mode == "training")
    compiled = card.compiled(function, state, images, cards=cards)
    found = traffic.of(compiled)
    convolving = sum(each.bytes for each in found.launches if each.is_convolution)
    return {
        "launches": len(found.launches),
        "our_launches": sum(each.is_ours for each in found.launches),
        "products": products.of(compiled.as_text()),
        "convolution_bytes": convolving,
        "other_bytes": found.bytes - convolving,
        "temporary_bytes": found.temporary_bytes,
    }


def _ratio(stock: dict[str, int], ours: dict[str, int]) -> float:
    moved = [each["convolution_bytes"] + each["other_bytes"] for each in (stock, ours)]
    return moved[1] / moved[0]


def _row(name: str, stock: dict[str, int], ours: dict[str, int]) -> str:
    pairs = (
        "".join(f"{each[column] / unit:10.{0 if unit == 1 else 2}f}" for each in (stock, ours))
        for column, (_, unit) in _COLUMNS.items()
    )
    return f"{name:<14}{''.join(pairs)}{_ratio(stock, ours):14.2f}"


def run(arguments: argparse.Namespace) -> None:
    names, modes = chosen("count", arguments.names, FAMILIES["classic"])
    for option in ("batch", "cards"):
        if (value := getattr(arguments, option)) is not None and value < 1:
            raise ValueError(f"--{option} must be at least 1, got {value}")
    if (path := arguments.json) and (path.is_dir() or not path.parent.is_dir()):
        raise ValueError(f"--json must name a file in a folder that exists, got {path}")
    if not importlib.util.find_spec("flax"):
        raise ValueError("count needs `pip install flax`")
    jax.config.update("jax_platforms", "cpu")  # a real card would run trials
    logging.getLogger("jax").setLevel(logging.CRITICAL)  # the plugin complains that it has none
    card.devices(arguments.cards)

    document: dict[str, Any] = {"card": card.NAME, "dtype": arguments.dtype, "jax": jax.__version__}
    document["cards"] = cards = arguments.cards
    target = f"an {card.NAME}" if cards == 1 else f"one of {cards} cards of the type {card.NAME},"
    print(f"Compiled for {target} in {arguments.dtype}. These are counts, and not times.")
    for mode in modes:
        titles = [title for title, _ in _COLUMNS.values()]
        print(f"\n{mode:<14}{''.join(f'{each:>20}' for each in titles)}    our bytes")
        print(f"{'':<14}{'     stock      ours' * len(titles)}  over stock's")
        results = document[mode] = {}
        for name in names:
            stock = counts(name, mode, arguments.dtype, arguments.batch, cards)
            with hook.rerouting(arguments.algorithm):
                ours = counts(name, mode, arguments.dtype, arguments.batch, cards)
            results[name] = {"stock": stock, "ours": ours}
            print(_row(name, stock, ours), flush=True)
            if path:
                path.write_text(json.dumps(document, indent=1) + "\n")
        mean = statistics.geometric_mean(_ratio(**each) for each in results.values())
        print(f"{'geometric mean':<{14 + 20 * len(titles)}}{mean:14.2f}")
