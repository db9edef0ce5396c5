"""Many attempts as one run: scheduling, resuming, regrading and replaying."""
