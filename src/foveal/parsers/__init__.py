"""Reads what models write: thoughts, tool calls and the markup of pages."""
