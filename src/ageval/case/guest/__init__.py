"""Code that runs inside an environment: the standard library alone, on Python 3.9 or later."""
