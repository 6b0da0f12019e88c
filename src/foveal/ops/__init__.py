"""The coarse ops that models are written against, and the back ends that run them."""
