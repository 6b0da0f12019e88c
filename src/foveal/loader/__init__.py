"""Opens a model's files, in any format, and gives its settings and its tensors."""
