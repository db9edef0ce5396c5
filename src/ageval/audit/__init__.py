"""Shows that tasks are sound before anyone pays for a run, by attempts that need no model."""
