"""One of the two processes of test_sharding.test_two_processes. Takes an address and a rank."""

import sys

import jax
from checks import assert_trees_exact, integers
from jax import NamedSharding, P
from test_sharding import PARAMS, X, assert_only_reduces_parameters, step_of, with_functions

address, rank = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)

(x,) = integers(1, X)
step = jax.jit(step_of(with_functions))
expected, _ = step(PARAMS, x)

mesh = jax.sharding.Mesh(jax.devices(), ("data",))
params = jax.device_put(PARAMS, NamedSharding(mesh, P()))
x = jax.make_array_from_callback(X, NamedSharding(mesh, P("data")), x.__getitem__)
assert mesh.size == 4
assert_only_reduces_parameters(step.lower(params, x).compile())
assert_trees_exact([each.addressable_data(0) for each in step(params, x)[0]], expected)

(image,) = integers(2, (1, 16, 6, 4))
expected, _ = step(PARAMS, image)
image = jax.make_array_from_callback(
    image.shape, NamedSharding(mesh, P(None, "data")), image.__getitem__
)
assert "all-gather" not in step.lower(params, image).compile().as_text()
assert_trees_exact([each.addressable_data(0) for each in step(params, image)[0]], expected)
jax.distributed.shutdown()
print("same gradients")
