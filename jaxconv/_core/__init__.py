"""The description of a pass, and the primitives that carry it through transformations."""
