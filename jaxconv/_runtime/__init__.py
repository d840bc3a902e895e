"""What this process has: extension modules, devices, clocks and stored winners."""
