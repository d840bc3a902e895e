"""Traces any call with any arguments, and leaves no tracer behind in a model."""

import inspect
from typing import Any

import jax
import numpy as np

from jaxconv._compat import Tracer
from jaxconv._runtime import devices
from jaxconv._tools.snapshot import Snapshot

_UNTRACEABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, jax.errors.UnexpectedTracerError)


class Call:
    """`fn(*args, **kwargs)`, as a function of its `arrays` alone, which are on its `device`."""

    def __init__(self, tool: str, fn: Any, args: Any, kwargs: Any) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be callable, got {fn!r:.80}")
        if inspect.ismethod(fn):  # so that a module's state is traced as a copy
            fn, args = fn.__func__, (fn.__self__, *args)
        self._tool = tool
        self._leaves, self._tree = jax.tree.flatten((fn, args, kwargs))
        if any(isinstance(leaf, Tracer) for leaf in self._leaves):
            raise TypeError(
                f"{tool} looks at a whole program, so call it outside jit, grad and vmap"
            )
        kinds = jax.Array | np.ndarray | jax.ShapeDtypeStruct
        self.arrays: dict[int, Any] = {
            place: leaf for place, leaf in enumerate(self._leaves) if isinstance(leaf, kinds)
        }
        placed = (each for each in self.arrays.values() if getattr(each, "committed", False))
        self.device = devices.device_of(next(placed, None))
        self.names: list[str] = []  # of the results, once it is traced

    @property
    def device_count(self) -> int:
        shardings = (getattr(each, "sharding", None) for each in self.arrays.values())
        return max((each.num_devices for each in shardings if each), default=1)

    def put_on_device(self) -> None:
        """For a tool that runs it."""
        if any(isinstance(each, jax.ShapeDtypeStruct) for each in self.arrays.values()):
            raise TypeError(
                f"{self._tool} runs fn, so it needs arrays and not shapes. `report` takes shapes"
            )
        self.arrays = {
            place: each if isinstance(each, jax.Array) else jax.device_put(each)
            for place, each in self.arrays.items()
        }

    def traced(self) -> Any:
        """Raises TypeError if fn needs values or stores arrays, and puts back what it changed."""
        before = Snapshot(self._leaves)
        try:
            traced = jax.jit(lambda arrays: self._run(arrays)).trace(self.arrays)
        except BaseException as error:
            before.restore()
            if isinstance(error, _UNTRACEABLE):
                raise TypeError(self._refusal("needs the values of its arrays")) from error
            error.add_note(self._refusal("raised this while it was traced"))
            raise
        if before.has_gained(Tracer):
            before.restore()
            raise TypeError(self._refusal("keeps arrays in objects that JAX cannot see"))
        return traced

    def _run(self, arrays: dict[int, Any]) -> list[Any]:
        filled = [arrays.get(place, leaf) for place, leaf in enumerate(self._leaves)]
        function, args, kwargs = jax.tree.unflatten(self._tree, filled)
        # A training step may return nothing, and change its arguments instead.
        trees = {
            "result": function(*args, **kwargs),
            "fn": function,
            "args": args,
            "kwargs": kwargs,
        }
        given = set(map(id, arrays.values()))
        results = [
            (name + jax.tree_util.keystr(path), leaf)
            for name, tree in trees.items()
            for path, leaf in jax.tree.leaves_with_path(tree)
            if isinstance(leaf, Tracer) and id(leaf) not in given
        ]
        self.names = [name for name, _ in results]
        return [leaf for _, leaf in results]

    def _refusal(self, cause: str) -> str:
        return (
            f"{self._tool} traces fn as one program, but fn {cause}. For a function that cannot "
            "be traced, such as Keras's `fit`, run it inside `with jaxconv.profile():`"
        )
