"""The step loop, and its blocking and async faces."""
