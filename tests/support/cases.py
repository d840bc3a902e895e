"""Lists of problems, in the notation of jaxconv/_tools/case.py."""

GEOMETRY = [
    # Ranks
    "5x7 o9",
    "2x19x5 k4 o6 pCAUSAL",
    "2x9x8x5 k3 o7 pSAME",
    "1x4x5x3x4x2 k2x3x1x2 o3 s1x2x1x1 p1",
    "1x3x3x2x4x3x4 k2 o2 g2 d1x1x1x2x1 pSAME flip",
    "1x2x3x2x3x2x3x2 k2x2x1x2x1x3 o3 s2x1x1x1x2x1 p1:0",
    # Every axis has parameters of its own
    "1x7x8x9x6 k4x2x3 g6 s1x3x2 d2x1x3 p3:0,1:2,5:4 flip",
    # Padding
    "2x12x11x4 k3 s2 p-2:3,2:-3",
    "1x21x3 k4 s2 pSAME_LOWER",
    "1x3x3x4 k2 p6",
    "2x1x2x3 k3 p2 reflect",
    "2x6x7x4 k3 g4 s2 p3:-1,-2:4 replicate",
    "2x8x12x16 k3 g16 s2 p1 circular",
    "1x5x19x2 k3 d1x12 p1,12 circular",
    "1x3x7x6x16 k3 o18 p1,4,2 symmetric,zeros,reflect",
    "1x2x3x32 k3x9 g16 d1x2 p1,30 reflect,circular",
    # Strides and dilation
    "2x13x14x9 k2 o10 s3 p1",
    "2x17x9x16 k3 o8 s3x2 d2x3 p2",
    "1x3x5x4 k7 s6 p4",
    "1x300x8 k3 d100 pSAME",
    "1x5x3 k2 s2000000000 d100000 p100000:0",
    "2x32x32x3 k8 o40 s8",
    # Groups
    "2x9x9x40 k3 g10 p1",
    "1x9x7x96 k3 g12 s2 p1",
    "1x8x8x72 k3 o48 g3 p1",
    "2x7x9x21 k3 o63 g21 s2 p1",
    "3x11x13x21 g21",
    "1x12x12x20 k13 g20 pSAME",
    "1x5x7x35 k5 g35 s2 d2 p7",
    "2x7x15x40 k3 g40 p1",
    "1x11x27x17 k5 g17 s2 p2:1,3:2 flip",
    "1x5x13x32 k4x7 g32 s2x1 p4,3 zeros,reflect",
    "1x9x29x16 k5x3 g16 d1x2 p0,2",
    "1x6x9x18 k3 o24 p1",
    "2x5x6x32 o56",
    "1x7x8x48 k2x3 o24 g3 s2",
    "1x6x19x48 k2x6 g3 p1 flip",
    # Few channels
    "2x17x16x3 k7 o32 s2 p3",
    "2x11x12x48 k3 o3 p1",
    "1x9x9x70 k3 o4 g2 p1 flip",
    "1x40x37x1 k5 p2",
    "1x5x6x7x33 k3 o1 p1",
    "2x5x41x3 k3 g3 p1 flip",
    "1x6x70x2 k2x5 o10 g2 s2x3 d2x1 p1,3:0",
    "1x3x4x50x6 k2x1x3 o5 d1x1x20 p0,0,9",
    # Winograd's tiles
    "2x9x10x8 k3 o16 p0",
    "1x7x11x5 k3x1 o9 d3x1 p2,1:-1",
    "1x13x12x12 k3 o18 g2 d2x3 p4:1,-1:5 flip",
    "1x6x5x9x8 k3 o8 p1",
    "1x13x17x9 k7x5 o8 s1x2 p3,1:4 flip",
    "2x43x8 k11 o5 s3 p-1:6",
    # So few positions that the filter streams past
    "1x1x1x77 o43",
    "2x3x2x13 k3 o35 s2x3 p1 flip",
    "3x5x70 k5 o16",
    # Empty
    "2x0x3 k1 p2",
    "2x5x0 k3 o4",
    "2x5x3 k3 o0",
]

# Channel counts that fill and overhang vectors of 2 to 16 lanes, and tiles of up to 4 vectors.
CHANNELS = [
    *(
        f"1x5x5x{c} k3 o{k} p1"
        for c, k in [(7, 8), (9, 15), (16, 17), (31, 32), (33, 48), (65, 64)]
    ),
    *(f"1x6x6x{c} k3 s2 p1 g{c}" for c in (3, 8, 16, 64, 65)),
]

# Large enough for several boxes, blocks, chunks, splits and threads.
BLOCKED = [
    "3x23x21x150 k3 o70 p1",
    "2x15x15x90 k3 o140 s2 p1",
    "2x19x18x700 o300",
    "1x20x20x3 k4 o2800 s4",
    "2x45x43x24 k3 o20 p1",
    "2x37x39x400 k3 g400 p1",
    "2x41x33x96 k3 g96 s2 p1",
    "1x9x17x15x20 k3 g20 p1",
    "1x2500x2 k2100 o1",
    "2x20x37x20 k3x9 g10 s2 d1x2 p3",
    "1x9x300x17 k2x4 g17 d2x3 s1x2 p1,5:0 flip",
    "1x7x6x300 k3 o200 p1 flip",
    "9x30x31x16 k3 o24 d1x2 p1",
    "3x70x150x1 k5 p2",
    "2x41x101x3 k4 o2 s2x3 p1",
    "2x70x66x3 k7 o300 s2 p3",
    "2x31x30x32 k3 p1 circular",
    "1x6x5x300 k4x3 o330 s2 p1",
    "2x3x4x140 k5 o280 g2 d2 p4",
    "1x7x7x70 k7 o100",
]

# Large enough for several of CUDA's tiles, steps and splits, with every width of access and every
# unit of the depthwise kernels.
CUDA_TILED = [
    "2x13x11x72 k3 o136 p1",
    "1x15x14x132 k3x2 o36 s2 p1 flip",
    "1x17x16x34 k2x3 o66 g2 s1x3 d2x1 p2",
    "1x40x40x3 k7 o24 s2 p3",
    "1x5x6x7x16 k3 o8 s2 p1",
    "3x500x16 o16",
    "2x12x13x16 k5 g16 p2 flip",
    "1x6x7x9x12 k3 g12 s1x2x1 d1x1x2 p1",
    "2x70x6 k4 g6 pCAUSAL",
    "1x16x15x8 k31 g8 p15",
    "2x9x10x24 k3 g3 s2 p1",
    "2x9x10x6 k3 g3 p1",
    "1x9x10x2 k3x4 o16 g2 s2x1 p1",
    "2x8x12x3 k4 o16 s4",
]

# One of each path through the kernels, for the subjects that multiply the cases.
REPRESENTATIVE = [
    "2x9x8x19 k3 o35 p1",
    "2x9x7x16 k3 o32 s2 p1",
    "2x9x8x35 k3 g35 s2 p1",
    "1x7x7x12 k3 o18 g6 p1",
    "1x8x8x40 k3 o2 p1",
    "2x5x35x3 k3 o2 s1x2 p1",
    "1x3x4x3x4x2 k2 o3 p1",
]

# What follows the spatial axes, for plans at sizes that are never run.
FILTERS = ["64 k3 p1", "3 k7 o64 s2", "256 k3 g256 d1000 pSAME", "512 o2048", "1 k31", "64 k3 o2"]
