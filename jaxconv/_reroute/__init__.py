"""Sends the convolutions of code that was written for lax to our primitives."""
