"""The case format's names for handlers, builders and checkers."""
