"""Serves the attempt's model to an outside agent on its own loopback, so that it needs no network and no key."""
