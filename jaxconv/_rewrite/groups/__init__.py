"""Gathers element-wise operations and sums into fusion groups, which run as one kernel each."""
