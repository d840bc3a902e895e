"""Shares a kernel's work among devices, along whichever axes the program has sharded."""
