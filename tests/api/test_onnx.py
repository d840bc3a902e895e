"""The Conv and ConvTranspose cases that ship with ONNX."""

import numpy as np
import onnx
import onnx.backend.test.case.node.conv
import onnx.backend.test.case.node.convtranspose
import pytest
from checks import assert_exact
from onnx.backend.test.case.node import _NodeTestCases  # collect_testcases builds every operator's

import jaxconv

CASES = [c for c in _NodeTestCases if c.model.graph.node[0].op_type in ("Conv", "ConvTranspose")]


def test_the_cases_were_found():
    assert len(CASES) >= 15


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_onnx_case(backend, case):
    (node,) = case.model.graph.node
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    ((arrays, (expected,)),) = case.data_sets
    x, w = arrays[:2]
    rank = w.ndim - 2
    stride = np.array(attributes.get("strides", [1] * rank))
    dilation = np.array(attributes.get("dilations", [1] * rank))
    padding = np.reshape(attributes.get("pads", [0] * 2 * rank), (2, rank)).T
    if automatic := attributes.get("auto_pad"):
        padding = automatic.decode().removesuffix("_UPPER")
    options = {"groups": attributes.get("group", 1), "layout": "channels_first"}

    function = jaxconv.conv
    if node.op_type == "ConvTranspose":
        function = jaxconv.conv_transpose
        options["output_padding"] = attributes.get("output_padding", 0)
        if "output_shape" in attributes:
            natural = (
                (np.array(x.shape[2:]) - 1) * stride + (np.array(w.shape[2:]) - 1) * dilation + 1
            )
            options["output_padding"] = attributes["output_shape"] - natural
    y = function(*arrays, stride=stride, padding=padding, dilation=dilation, **options)
    assert_exact(y, expected)
