"""Reads pages into elements, and writes those as one document."""
