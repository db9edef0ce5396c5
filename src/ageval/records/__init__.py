"""The run record, `ageval.run/1`. Statistics, reports and comparisons read nothing else."""
