"""With channels first, the functions give PyTorch's values and gradients."""

import functools
import json

import jax
import pytest
import pytorch_record
from checks import integers

import jaxconv

RECORDED = json.loads(pytorch_record.FILE.read_text())


@pytest.mark.parametrize("name", pytorch_record.CASES)
def test_values_and_gradients(backend, name):
    function = jaxconv.conv_transpose if "transpose" in name else jaxconv.conv
    layer = functools.partial(function, layout="channels_first", **pytorch_record.CASES[name][2])
    y, pullback = jax.vjp(layer, *pytorch_record.operands(name))
    arrays = (y, *pullback(*integers(1, y.shape)))
    assert [list(y.shape), *(each.ravel().tolist() for each in arrays)] == RECORDED[name]


@pytest.mark.needs("torch")
def test_the_record_is_what_pytorch_gives():
    assert {name: pytorch_record.record(name) for name in pytorch_record.CASES} == RECORDED
