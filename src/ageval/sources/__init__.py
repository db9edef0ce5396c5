"""What a command is pointed at. Loaders read each format into task definitions, and the planner resolves those."""
