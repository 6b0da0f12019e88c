"""The data that passes between the stages: units, steps, adapters and outputs."""
