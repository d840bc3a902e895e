"""Support for `jax.export`."""

from jax.export import DisabledSafetyCheck

from jaxconv._runtime import backends


def export_checks() -> list[DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts jaxconv's custom calls.

    The process that runs the exported program must import jaxconv.

    Examples:
        >>> exported = jax.export.export(jax.jit(conv), disabled_checks=export_checks())
        >>> exported(jnp.ones((4, 1)), jnp.ones((3, 1, 1))).out_avals[0].shape
        (4, 1)
    """
    targets = {
        each.target(*key) for each in backends.BUILT.values() for key in each.module.handlers
    }
    return [DisabledSafetyCheck.custom_call(target) for target in sorted(targets)]
