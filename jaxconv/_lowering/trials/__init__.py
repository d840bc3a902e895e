"""Measured choices of algorithm: the trial of a pass, and which winner belongs to it."""
