"""A module for each format that a document can be written in."""
