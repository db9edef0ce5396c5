"""Shows what happened: in the terminal, in a browser, and to other programs. All of it reads run records."""
