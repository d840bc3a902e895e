"""The benchmark behind `python -m jaxconv bench`. docs/performance.md gives its method."""
