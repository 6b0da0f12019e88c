"""Reads the Markdown that models write, with markdown-it."""
