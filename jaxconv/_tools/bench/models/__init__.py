"""`python -m jaxconv bench models`: whole training steps, and inference at batch 1."""
