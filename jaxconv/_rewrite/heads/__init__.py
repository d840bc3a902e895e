"""Finds the convolutions and poolings that are ours, with their pads, crops and flips."""
