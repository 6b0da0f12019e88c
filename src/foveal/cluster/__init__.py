"""Spreads work over processes and machines."""
