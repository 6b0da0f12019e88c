"""Checkpoints in safetensors files, plain or quantised before they were published."""
