"""One rewrite of a finished program, just before it is lowered.

By then its derivatives are plain arithmetic. lax's convolutions and poolings become ours, and the
element-wise operations and sums around them become programs. No layer is known here by name.
"""
