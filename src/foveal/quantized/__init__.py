"""Checkpoints that were quantised before they were published."""
