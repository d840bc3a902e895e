"""Measured choices of algorithm: at first compile, by `autotune`, and the file of winners."""
