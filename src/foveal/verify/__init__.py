"""Compares a checkpoint in foveal with the same checkpoint in transformers, stage by stage."""
