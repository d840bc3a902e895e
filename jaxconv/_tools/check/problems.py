"""Ragged problems. They launch every kernel, and reach every width of access and edge."""

# Each with the activation of its epilogue.
PROBLEMS = {
    "2x13x11x72 k3 o136 p1": "gelu",
    "3x14x9x19 k3x2 o35 s2 p1 flip": "relu",
    "1x5x6x7x12 k3 o20 d2 p2 g2": "silu",
    "2x9x43x3 k5 o2 p2": "relu",
    "3x157x1 k7 p3": "silu",
    "1x5x4x5x6x3 k2x2x1x3 o5 s2 p1": "relu",
    # wgmma's gathers of one and of three axes, and wide columns for the mma halo kernels.
    "2x5x7x6x16 k3x2x3 o64 s2 p1 flip": "silu",
    "2x90x32 k4 o24 s2 d3 p2": "relu",
    # Depthwise layers and narrow groups, for each set of channels that a thread can take.
    "2x11x19x36 k3x5 s2 p2 g36": "gelu",
    "1x12x21x24 k3x11 d2 p5 g24 flip": "relu",
    "2x37x6 k4 p1 g6": "relu",
    "1x9x10x40 k3 p1 g10": "gelu",
    "2x8x9x3 k3 o12 p1 g3": "relu",
    "2x8x9x6 k2x3 p1 g3 flip": "relu",
    "1x10x9x12 k3x2 o3 p1 g3": "relu",
    # On 132 multiprocessors, wgmma's blocks get three tiles each: of pixels, and then of filters.
    "1x70000x8 k3 p1": "relu",
    "1x70x2160 g270": "relu",
}
