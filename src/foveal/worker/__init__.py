"""Holds the weights and the bytes behind the caches, and turns a Step into a StepResult."""
