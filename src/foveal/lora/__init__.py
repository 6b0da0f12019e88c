"""LoRA adapters: reading one, finding its layers, and keeping it."""
