"""Finds bias, normalisation, residual and activation in stock code, by their meaning.

No kind of normalisation is known here by name. Each is a sum and a sum of squares, a little
arithmetic on those, and then arithmetic on the array with operands that are broadcast along some of
its axes. The interpreter keeps that as an `Expression`, and runs one kernel for its value.
"""
