"""Fixtures, case collection and repeats for pytest."""
