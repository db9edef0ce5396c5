"""Environments run an attempt's commands. `docker`, `bubblewrap` and `local` follow one small protocol."""
