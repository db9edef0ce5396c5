"""Hard checks. A new one is a subclass of `Check`, and an entry in `registry.CHECKS`."""
