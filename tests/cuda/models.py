"""Models and units, without an engine around them."""

from foveal.core.units import Unit
from foveal.layers.weights import Weights
from foveal.loader.safetensors.checkpoint import SafetensorsCheckpoint
from foveal.media.image import open_image
from foveal.media.sources import MediaAccess
from foveal.models.registry import family_of
from tests.support.engines import noise

_SIZES = [(168, 112), (96, 128), (64, 96), (128, 168)]


def model_on(ops, folder):
    checkpoint = SafetensorsCheckpoint(str(folder))
    family = family_of(checkpoint)
    return family.model(checkpoint, Weights(checkpoint.tensors(), ops, family.renames))


def processor_of(folder):
    checkpoint = SafetensorsCheckpoint(str(folder))
    return family_of(checkpoint).processor(checkpoint)


def units_of(folder, count):
    """Each from a picture of another shape, and of at most 64 patches."""
    processor, units = processor_of(folder), []
    options = {"max_pixels": 11_000} | {"min_pixels": 3136} if "max_pixels" in processor.options else {}
    for seed, size in enumerate(_SIZES[:count]):
        plan = processor.plan_image(open_image(noise(*size, seed), MediaAccess()), options, 0)
        units.append(Unit.of(next(iter(plan.cut())), plan.slots[0].rows, plan.slots[0].cost))
    return units
