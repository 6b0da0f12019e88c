"""The blocks that model families are wired from."""
