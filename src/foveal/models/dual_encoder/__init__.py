"""SigLIP, SigLIP 2 and CLIP: a tower for pictures and one for texts, whose vectors share a space."""

from functools import partial

from foveal.models.dual_encoder.model import load_clip, load_siglip
from foveal.models.dual_encoder.processor import ClipProcessor, NaflexProcessor, SiglipProcessor
from foveal.models.dual_encoder.retrieval import PictureOrText
from foveal.models.family import Family

_family = partial(Family, has_cuda_kernels=False, retrieval=PictureOrText)

FAMILIES = {
    "SiglipModel": _family(SiglipProcessor, load_siglip),  # SigLIP 2 of a fixed size has this name too.
    "Siglip2Model": _family(NaflexProcessor, partial(load_siglip, is_flexible=True)),
    "CLIPModel": _family(ClipProcessor, load_clip),
}
