"""Inputs on which convolution libraries have gone wrong, named for the fault. See _tools/case.py.

Those that need more than a geometry and a type have tests of their own in test_hard_cases.py, and
the largest are in test_huge.py.
"""

FAULTS = {
    "a crop reads out of bounds": ["1x15x6x8 p0,-5:1"],
    "a crop removes a whole axis": ["1x15x6x17 p-15:1,0"],
    "channels near the width of a vector": [f"1x6x6x{c} k3 s2 p1 g{c}" for c in (23, 24, 25)],
    "wgrad overruns scratch narrower than a vector": ["32x32x4 o8 s2"],
    "no window covers the tail of the input": ["1x11x2 k4 s4 pVALID"],
    "strided depthwise dgrad": [f"1x8x8x16 k{k} s2 g16 pSAME" for k in (3, 7)],
    "one-sided padding in 3-D": ["2x8x8x8x3 k3 o2 s2 p0:1"],
    "one axis takes the parameter of another": [
        f"2x9x10x11x3 k2x3x4 o5 s3x2x1 d1x3x2 p0:1,2:3,4:5{flip}" for flip in ("", " flip")
    ],
    "the gradients ignore groups": ["2x7x7x6 k3 o9 g3"],
    "dilation changes only the size of the output": ["1x8x1 k3 d2 pVALID"],
    "a depth multiplier": ["1x6x6x2 k3 o32 g2"],
    "SAME with a stride above the kernel": ["1x20x1 k5 s10 pSAME", "1x20x1 k5 s10 pSAME_LOWER"],
    "SAME with dilation": ["1x22x1 k3 d2 pSAME"],
    "the kernel is larger than the input": ["1x2x2x6 k3 o4 g2 pVALID", "1x34x1x1 k3 s2 pVALID"],
    "an empty batch": ["0x5x5x2 k3"],
    "circular padding on the wrong axis": ["1x20x10x6 k3 o1 p0,1 circular"],
    "phases with no tap lie side by side, as panels do": [
        f"27x2x3x{c} o9 s2 p0:5,0" for c in (16, 24, 32, 48, 64)
    ],
    "one-sided circular padding": ["1x5x5x1 k3 p3:0,4:0 circular"],
    "padding wider than the input": [f"1x10x10x10 k3 d15 p15 {m}" for m in ("circular", "reflect")],
}

IN_ONE_TYPE = {
    "grouped int8": ("1x1x1x4 g2", "int8"),
    "stride with dilation in 16 bits": ("2x16x4 k3 o16 s2 d2 pSAME", "bfloat16"),
}

# Each is the convolution whose adjoint is meant, and the output padding that gives its input back.
TRANSPOSED = {
    "output padding": ("1x14x14x3 k3 o16 s2 p1", 1),
    "the backward pass swaps stride and dilation": ("1x9x9x2 k3 s2", 0),
    "circular padding is not transposed": ("1x6x2 k4 pSAME circular", 0),
}

# More samples, pixels or channels than 16 bits count.
GRID_LIMITS = ["70000x2x2x1", "1x256x256x8 k3 p1", "1x4x65536 k2 g65536 pCAUSAL"]
