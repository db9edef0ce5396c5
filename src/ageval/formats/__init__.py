"""The files that people write for a dataset or a Harbor task, as typed models."""
