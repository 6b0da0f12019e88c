"""LoRA adapters with seeded weights, saved by PEFT."""

import peft
import torch


def save_adapter(model, folder, targets, *, seed=0, **settings):
    """Gives `model` with the adapter in it."""
    config = peft.LoraConfig(target_modules=targets, **{"r": 4, "lora_alpha": 6} | settings)
    adapted, generator = peft.get_peft_model(model, config), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in adapted.named_parameters():
            if ".lora_A." in name or ".lora_B." in name:
                weight.copy_(torch.randn(weight.shape, generator=generator) * 0.5 / weight[0].numel() ** 0.5)
        for name, weight in adapted.named_parameters():
            if "lora_magnitude_vector" in name or ".modules_to_save." in name:
                weight.mul_(1 + torch.randn(weight.shape, generator=generator) / 5)
    adapted.save_pretrained(folder)
    return adapted.eval().requires_grad_(False)


def linear_names(model):
    """Every layer that an adapter can update: decoder, head, tower, patch embedding and connector."""
    kinds = (torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d)
    return [name for name, module in model.named_modules() if isinstance(module, kinds)]
