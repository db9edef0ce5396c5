"""One extension of each kind, written as another package would write it."""
