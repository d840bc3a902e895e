"""Shows `checkify` and checkpoint policies a rerouted operation as the one that the user wrote."""

from typing import Any

from jax import lax

from jaxconv import _compat
from jaxconv._compat import Primitive
from jaxconv._core.operation import OPERATION
from jaxconv._core.primitives import PRIMITIVES
from jaxconv._core.tallied import TALLIED
from jaxconv._reroute import convolution


def as_stock(stand_in: Primitive, stock: Primitive) -> None:
    def original(eqn: Any) -> Any:
        params = {name: value for name, value in eqn.params.items() if name != "algorithm"}
        return eqn.replace(primitive=stock, params=params)

    _compat.checkpoint_as(stand_in, original)
    _compat.check_for_nans(stand_in)


def _in_lax(eqn: Any) -> Any:
    problem = eqn.params["task"].problem
    if not problem.rerouted:
        return eqn
    params = convolution.pointwise(problem.rank + 2, problem.precision) | {
        "window_strides": problem.stride,
        "padding": problem.pads,
        "rhs_dilation": problem.dilation,
        "feature_group_count": problem.groups,
    }
    return eqn.replace(primitive=lax.conv_general_dilated_p, invars=eqn.invars[:2], params=params)


for _primitive in (*PRIMITIVES.values(), TALLIED):
    _compat.checkpoint_as(_primitive, _in_lax)
    _compat.check_for_nans(_primitive)
_compat.check_for_nans(OPERATION)
