"""`explain`, `autotune` and the command line."""
