"""Writes a program as CUDA source. cpp/cuda/kernels/tail.cuh shows its form."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxconv._core.program import POOLED, ROW_SUM, Program

_TYPES = {"float32": "float", "bfloat16": "BFloat16", "float16": "Float16", "bool": "uint8_t"}
_TYPES |= {name: f"{name}_t" for name in ("int32", "int8", "uint8")}

_EXPRESSIONS = {
    "add": "add({0}, {1})",
    "sub": "subtract({0}, {1})",
    "mul": "multiply({0}, {1})",
    "div": "divide({0}, {1})",
    "max": "maximum({0}, {1})",
    "min": "minimum({0}, {1})",
    "multiply_add": "multiply_add({0}, {1}, {2})",
    "scale_shift": "multiply_add(subtract({0}, {1}), {2}, {3})",
    "if_greater": "either({0} > {1}, {2}, {3})",
    "if_at_least": "either({0} >= {1}, {2}, {3})",
    "if_equal": "either({0} == {1}, {2}, {3})",
    "abs": "fabsf({0})",
    "round": "rintf({0})",
    "to_bfloat16": "rounded<BFloat16>({0})",
    "to_float16": "rounded<Float16>({0})",
    "logistic": "gated(1.0F, {0})",
    **{op: op + "f({0})" for op in ("sqrt", "exp", "expm1", "log", "log1p", "tanh")},
    **{op: op + "f({0})" for op in ("erf", "erfc", "sin", "cos")},
}
_KINDS = {(True, True): "Image", (False, True): "PerChannel", (True, False): "PerPixel"}

_TAIL = """\
struct {name} {{
  using Head = {head};
  static constexpr int kSums = {sums};
  static constexpr int kRowSums = {row_sums};
  static constexpr bool kReadsImages = {reads_images};

  template <int kChannels, int kRows>
  struct Body {{
{arrays}
    template <class Visit>
    JAXCONV_DEVICE void for_each_array(const Visit& visit) {{
{visits}    }}

{row_terms}    JAXCONV_DEVICE void compute(int row, int i, float unrounded, float head,
                                const float* row_sums, Pack<float, kChannels>* totals) {{
{steps}    }}
  }};
}};
"""
_ROW_TERM = """\
    template <int kSum>
    JAXCONV_DEVICE float row_term(int row, int i, float head, const float* row_sums) const
      requires(kSum == {number}) {{
{steps}    }}

"""
_ENTRY = """
extern "C" __global__ void __launch_bounds__(Chosen::kBlockThreads, {blocks})
    {name}({parameters}) {{
  Chosen::{call};
}}
"""


class Instance(NamedTuple):
    """A kernel, as cpp/cuda/planning/instance.h names it."""

    header: str
    kernel: str


class Entry(NamedTuple):
    name: str
    call: str  # of one of the kernel's functions, with `params` and any `arrays`


class Array(NamedTuple):
    """One of a tail's arrays, as cpp/cuda/kernels/tail_arrays.cuh has them."""

    kind: str
    dtype: np.dtype
    place: int  # in TailParams


def unit(instance: Instance, tails: str, entries: Sequence[Entry], is_roomy: bool) -> str:
    """A kernel that `is_roomy` has one block fewer on a multiprocessor, and so more registers."""
    blocks = "greater(Chosen::kResidentBlocks - 1, 1)" if is_roomy else "Chosen::kResidentBlocks"
    parameters = ["const Chosen::Params JAXCONV_PARAMETER params"]
    parameters += ["const TailParams JAXCONV_PARAMETER arrays"] * bool(tails)
    return "".join(
        [
            f'#include "cuda/algorithms/{instance.header}"\n\n',
            "using namespace jaxconv;\nusing namespace jaxconv::cuda;\n\n",
            f"using Chosen = {instance.kernel};\n\n{tails}",
            *(
                _ENTRY.format(blocks=blocks, name=name, parameters=", ".join(parameters), call=call)
                for name, call in entries
            ),
        ]
    )


def operand(program: Program, number: int, dtype: np.dtype, place: int) -> Array:
    shape = program.operands[number]
    if _fills(program, shape):
        return Array("Image", dtype, place)
    _, pixels, channels = program.flat(shape)
    return Array(_KINDS.get((pixels > 1, channels > 1), "PerSample"), dtype, place)


def result(program: Program, number: int, place: int) -> Array:
    shape, dtype = program.results[number]
    return Array("Result" if _fills(program, shape) else "PixelResult", dtype, place)


def _fills(program: Program, shape: Sequence[int]) -> bool:
    return math.prod(shape) == math.prod(program.domain.shape)


def tail(
    program: Program, head: np.dtype, loads: Mapping[int, Array], stores: Mapping[int, Array]
) -> str:
    """The arrays are given by their numbers in the program. A load of any other is the head."""
    ends = program.places_of("store", "sum_pixels")
    sums = sorted(each.immediate for each in program.code if each.op == "sum_pixels")
    steps = []
    for place in program.needed_for(ends, given=ROW_SUM):
        op, immediate, operands = program.code[place]
        values = [f"v{i}" for i in operands]
        if op == "store":
            # The store rounds, so the head need not be rounded for it first.
            source, array = program.code[operands[0]], stores[immediate]
            is_head = source.op == "load" and source.immediate not in loads and array.dtype == head
            steps.append(f"a{array.place}.set(i, {'unrounded' if is_head else values[0]});")
        elif op == "sum_pixels":
            total = f"totals[{sums.index(immediate)}].at[i]"
            steps.append(f"{total} = multiply_add({', '.join(values)}, {total});")
        else:
            steps.append(_definition(program, place, loads))
    row_terms = []
    for number, place in enumerate(program.places_of(ROW_SUM)):
        (term,) = program.code[place].operands
        own = [_definition(program, i, loads) for i in program.needed_for([term], given=ROW_SUM)]
        row_terms.append(_ROW_TERM.format(number=number, steps=_lines([*own, f"return v{term};"])))
    arrays = [*_loaded(program, program.needed_for(ends), loads), *stores.values()]
    return _struct("Tail", head, len(sums), arrays, steps, row_terms)


def pooled(program: Program, dtype: np.dtype, loads: Mapping[int, Array]) -> str:
    """A tail whose one sum is of the x of a pooling's gradient, for one pixel at a time."""
    if not (places := program.needed_for(program.places_of(POOLED))):
        return _struct("Pooled", dtype, 1, [Array("Image", dtype, 0)], [_POOL.format("a0(row, i)")])
    *values, end = places
    steps = [_definition(program, place, loads) for place in values]
    steps.append(_POOL.format(f"v{program.code[end].operands[0]}"))
    return _struct("Pooled", dtype, 1, list(_loaded(program, places, loads)), steps)


_POOL = "totals[0].at[i] = {};"


def _loaded(program: Program, places: Sequence[int], loads: Mapping[int, Array]) -> Iterator[Array]:
    numbers = {each.immediate for i in places if (each := program.code[i]).op == "load"}
    return (array for number, array in loads.items() if number in numbers)


def _lines(steps: Sequence[str]) -> str:
    return "".join(f"      {each}\n" for each in steps)


def _definition(program: Program, place: int, loads: Mapping[int, Array]) -> str:
    each = program.code[place]
    if each.op == ROW_SUM:
        return f"const float v{place} = row_sums[{program.places_of(ROW_SUM).index(place)}];"
    if each.op == "constant":
        number = np.uint32(each.immediate).view(np.float32)
        return f"const float v{place} = reinterpret<float>({each.immediate:#010x}U);  // {number:g}"
    if each.op == "load":
        array = loads.get(each.immediate)
        return f"const float v{place} = {f'a{array.place}(row, i)' if array else 'head'};"
    expression = _EXPRESSIONS[each.op].format(*(f"v{i}" for i in each.operands))
    return f"const float v{place} = {expression};"


def _struct(
    name: str,
    head: np.dtype,
    sums: int,
    arrays: Sequence[Array],
    steps: Sequence[str],
    row_terms: Sequence[str] = (),
) -> str:
    declarations = (
        f"    {kind}<{_TYPES[dtype.name]}, kChannels, kRows> a{place};\n"
        for kind, dtype, place in arrays
    )
    return _TAIL.format(
        name=name,
        head=_TYPES[head.name],
        sums=sums,
        reads_images=str(any(each.kind == "Image" for each in arrays)).lower(),
        arrays="".join(declarations),
        visits="".join(f"      visit(a{each.place}, {each.place});\n" for each in arrays),
        row_sums=len(row_terms),
        row_terms="".join(row_terms),
        steps=_lines(steps),
    )
