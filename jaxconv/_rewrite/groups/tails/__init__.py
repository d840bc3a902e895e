"""Fusion on CUDA: finds the part of a group that has the form of a kernel's tail."""
