"""Hard checks. A check is a subclass of `Check`, and `registry.CHECKS` finds it by name."""
