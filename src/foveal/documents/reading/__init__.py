"""How a page is read: from its text layer, laid out by the model, or by the model alone."""
