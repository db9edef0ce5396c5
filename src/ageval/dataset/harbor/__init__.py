"""Harbor tasks, translated as they are read into tasks like any other."""
