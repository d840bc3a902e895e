"""Fusion on CUDA: finds the part of a wave that has the form of a kernel's tail."""
