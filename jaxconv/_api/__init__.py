"""The public functions: they check a user's arguments, and describe each pass once."""
