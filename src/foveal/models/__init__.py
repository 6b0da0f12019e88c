"""One folder for each family: a processor, which has no weights, and a model."""
