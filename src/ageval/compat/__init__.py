"""The JSON of the tools whose formats ageval runs, made from its own records."""
