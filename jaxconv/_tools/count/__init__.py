"""`python -m jaxconv count`: the GPU's program without a card."""
