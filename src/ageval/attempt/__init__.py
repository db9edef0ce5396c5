"""One attempt at one task: start, drive the agent, stop it, collect its outputs, and score them elsewhere."""
