"""LoRA adapters: naming one, reading it, finding its layers, and keeping it."""

from foveal.lora.request import LoRARequest

__all__ = ["LoRARequest"]
