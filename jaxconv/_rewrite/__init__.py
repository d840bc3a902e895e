"""One rewrite of a finished program, just before it is lowered.

By then its derivatives are plain arithmetic. The stages run in this order, and walk.py calls them:

    opening   opens the plain calls, and merges equal equations
    steady    takes a convolution that does not change out of its loop, or computes it at once
    heads     makes a `Fused` of each convolution and pooling that is ours
    groups    gives those the element-wise operations and sums that follow them
    emit      settles each route, and writes out the kernels with the transposes around them

No stage edits an equation of the user's. It is either left as it was written, or taken into a
`Fused`, which keeps it. No layer is known here by name.
"""
