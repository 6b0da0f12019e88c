"""The engine's face for asyncio, with its admission control, threads and metrics."""
