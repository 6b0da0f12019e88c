"""The settings that the processor and the model must agree on."""

from dataclasses import dataclass, replace
from typing import Self

from foveal.errors import CheckpointError
from foveal.layers.siglip import SiglipConfig
from foveal.loader.checkpoint import Checkpoint

# Where SigLIP's own defaults differ from those that `SiglipConfig` assumes.
TOWER_DEFAULTS = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}


@dataclass(frozen=True)
class VisionConfig:
    tower: SiglipConfig
    drops_last_layer: bool  # if so, `tower` is already one layer short
    queries: int

    @classmethod
    def parse(cls, checkpoint: Checkpoint) -> Self:
        config, settings = checkpoint.config, checkpoint.processor_settings()
        # All versions share one architecture name, but not a tower, a decoder or a prompt format.
        if str(config.get("version")) != "2.6":
            version = config.get("version") or "(no version stated)"
            raise CheckpointError(
                f"{checkpoint.name} is MiniCPM-V {version}. Only 2.6 and 4.6 are supported."
            )
        if not config.get("vision_config"):
            raise CheckpointError(f"config.json of {checkpoint.name} has no vision_config.")
        if not (config.get("slice_mode", True) and settings.get("slice_mode", True)):
            raise CheckpointError("slice_mode=false is not supported; max_slice_nums=1 turns slicing off.")
        tower = SiglipConfig.parse({**TOWER_DEFAULTS, **config["vision_config"]})
        queries, drops = config.get("query_num", 64), config.get("drop_vision_last_layer", True)
        for name, value in (("patch_size", tower.patch_size), ("image_feature_size", queries)):
            if settings.get(name, value) != value:
                raise CheckpointError(
                    f"The processor setting {name} is {settings[name]}, but config.json implies {value}."
                )
        return cls(replace(tower, depth=tower.depth - 1) if drops else tower, drops, queries)
