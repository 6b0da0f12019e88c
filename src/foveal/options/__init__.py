"""The options of an engine and of its requests, each declared once, and the checks of users' values."""
