"""The engine, and its two faces: `LLM` and `AsyncLLM`."""
