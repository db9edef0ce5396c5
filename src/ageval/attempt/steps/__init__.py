"""The course of a task that is graded by scripts in containers, step by step, as Harbor's are."""
