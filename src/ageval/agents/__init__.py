"""Who acts in an attempt: our own tool loop, or somebody else's program."""
