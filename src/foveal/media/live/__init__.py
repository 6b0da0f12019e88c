"""Video without an end: its sources, its windows, and the thread that reads ahead of the model."""
