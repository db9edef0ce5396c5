"""Cases: declarative conversations with mocks and checks. One engine runs them, in plugins and in tasks."""
