"""Where commands execute: `docker`, `bubblewrap` or `local`, behind one small protocol."""
