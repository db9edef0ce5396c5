"""Cases: declarative conversations, with mocks and checks. One engine plays them, in plugins and in tasks."""
