"""Decides what runs each pass, and writes that into the program."""
