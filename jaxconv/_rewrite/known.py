"""Whether the rewrite knows all that an equation says. If it does not, no rule may take it."""

from typing import Any

from jaxconv import _compat

_WINDOW = "window_dimensions window_strides padding"
_PARAMETERS = {
    name: frozenset(parameters.split())
    for name, parameters in {
        "bitcast_convert_type": "new_dtype",
        "broadcast_in_dim": "shape broadcast_dimensions sharding",
        "concatenate": "dimension",
        "conv_general_dilated": "window_strides padding lhs_dilation rhs_dilation "
        "dimension_numbers feature_group_count batch_group_count precision "
        "preferred_element_type out_sharding",
        "convert_element_type": "new_dtype weak_type sharding",
        "dot_general": "dimension_numbers precision preferred_element_type out_sharding",
        "gather": "dimension_numbers slice_sizes unique_indices indices_are_sorted mode "
        "fill_value out_sharding",
        "integer_pow": "y",
        "iota": "dtype shape dimension sharding",
        "jaxconv_constant": "held",
        "jaxconv_dgrad": "task",
        "jaxconv_fprop": "task",
        "jaxconv_wgrad": "task",
        "name": "name",
        "pad": "padding_config",
        "pvary": "axes",
        "reduce_max": "axes out_sharding",
        "reduce_sum": "axes out_sharding",
        "reduce_window_max": f"{_WINDOW} base_dilation window_dilation",
        "reduce_window_sum": f"{_WINDOW} base_dilation window_dilation",
        "reshape": "new_sizes sharding",
        "reshard": "dst_sharding concrete_mesh",
        "rev": "dimensions",
        "round": "rounding_method",
        "scatter-add": "dimension_numbers update_jaxpr update_consts unique_indices "
        "indices_are_sorted mode out_sharding",
        "select_and_scatter_add": f"{_WINDOW} select_prim",
        "slice": "start_indices limit_indices strides",
        "split": "axis sizes",
        "squeeze": "dimensions",
        "stack": "axis",
        "tile": "reps",
        "transpose": "permutation",
    }.items()
}


def doubt(eqn: Any, *also_known: str) -> str | None:
    """What is unknown about it. A parameter that is None asks for nothing."""
    expected = _PARAMETERS.get(eqn.primitive.name, frozenset())
    for name, value in eqn.params.items():
        if value is not None and name not in expected and name not in also_known:
            return f"jaxconv does not know its parameter {name!r}"
    if not all(_compat.is_in_device_memory(each.aval) for each in (*eqn.invars, *eqn.outvars)):
        return "not all of its operands are plain arrays in the device's memory"
    if eqn.effects or _compat.is_placed(eqn):
        return "it has an effect, or is told where to run"
    return None


def is_a(eqn: Any, *primitives: Any) -> bool:
    """Whether there is an equation, of one of those primitives, and nothing about it is unknown."""
    return eqn is not None and eqn.primitive in primitives and not doubt(eqn)
