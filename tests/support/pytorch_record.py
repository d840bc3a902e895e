"""Records PyTorch's values and gradients in pytorch_record.json, so that tests need no PyTorch.

Run this file to write it again.
"""

import json
from pathlib import Path

from checks import integers

FILE = Path(__file__).with_suffix(".json")

# By name: the shapes of x and w, and the keywords that both libraries take.
CASES = {
    "conv 1-D": ((2, 4, 9), (6, 2, 3), {"stride": 2, "padding": 2, "dilation": 2, "groups": 2}),
    "conv 2-D": ((1, 3, 6, 5), (2, 3, 3, 2), {"stride": (2, 1), "padding": (1, 0)}),
    "conv 3-D depthwise": ((1, 2, 3, 4, 3), (4, 1, 2, 3, 2), {"padding": (0, 1, 0), "groups": 2}),
    "conv unbatched same": ((2, 7), (3, 2, 3), {"padding": "same", "dilation": 2}),
    "conv circular": ((1, 2, 4, 4), (2, 2, 3, 3), {"padding": (1, 2), "padding_mode": "circular"}),
    "conv reflect": ((1, 2, 4, 4), (2, 2, 3, 3), {"padding": (2, 1), "padding_mode": "reflect"}),
    "conv replicate": ((1, 2, 5), (2, 2, 3), {"padding": 3, "padding_mode": "replicate"}),
    "transpose 1-D": ((2, 2, 4), (2, 3, 4), {"stride": 2, "padding": 1}),
    "transpose gaps": ((1, 2, 4), (2, 2, 2), {"stride": 3, "padding": 0, "output_padding": 2}),
    "transpose 2-D groups": (
        (1, 4, 3, 3),
        (4, 3, 3, 2),
        {"stride": (2, 3), "padding": (1, 0), "output_padding": (1, 2), "groups": 2},
    ),
    "transpose 3-D dilated": (
        (1, 2, 2, 2, 2),
        (2, 1, 2, 2, 2),
        {"stride": 2, "padding": 1, "dilation": (1, 2, 3), "output_padding": 1},
    ),
}


def operands(name):
    x_shape, w_shape, options = CASES[name]
    outputs = w_shape[1] * options.get("groups", 1) if "transpose" in name else w_shape[0]
    return integers(0, x_shape, w_shape, outputs)


def record(name):
    """The shape of y, then y, dx, dw and dbias, flattened."""
    import torch

    _, w_shape, options = CASES[name]
    x, w, bias = (torch.tensor(each, requires_grad=True) for each in operands(name))
    rank = len(w_shape) - 2
    kind = getattr(torch.nn, f"{'ConvTranspose' if 'transpose' in name else 'Conv'}{rank}d")
    layer = kind(x.shape[-rank - 1], len(bias), w_shape[2:], **options)
    y = torch.func.functional_call(layer, {"weight": w, "bias": bias}, x)
    y.backward(torch.tensor(*[each.tolist() for each in integers(1, y.shape)]))
    arrays = (y.detach(), x.grad, w.grad, bias.grad)
    return [list(y.shape), *(each.flatten().int().tolist() for each in arrays)]


if __name__ == "__main__":
    rows = (
        f"{json.dumps(name)}: {json.dumps(record(name), separators=(',', ':'))}" for name in CASES
    )
    FILE.write_text("{\n" + ",\n".join(rows) + "\n}\n")
