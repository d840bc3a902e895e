"""Writes out each fused call as its kernel, and prepares the filters that do not change."""
