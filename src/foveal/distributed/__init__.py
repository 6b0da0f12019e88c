"""One model on several processes. Orders and replies pass through the engine, activations between ranks."""
