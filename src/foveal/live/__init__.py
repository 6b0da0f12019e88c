"""Live video: its sources, its windows, and the questions that are asked about them."""
