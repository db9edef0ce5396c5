"""Datasets: their files, checked and hashed, and the job that runs them."""
