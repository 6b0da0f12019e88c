"""From colours that a file names by the numbers of H.273, such as HDR's, to sRGB.

swscale can do this too, but takes seconds to make its table, and either clips the highlights or turns white
to grey. So the signals are made linear here, as BT.2100 defines them, and FFmpeg's filter maps the tones.
"""

from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ImageFilter

_Colours: TypeAlias = NDArray[np.float64]  # [..., 3]

_PQ, _HLG = 16, 18
_BT709, _BT2020, _DISPLAY_P3 = 1, 9, 12
_CHROMATICITIES = {  # x and y of red, green and blue
    _BT709: ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06)),
    _BT2020: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046)),
    _DISPLAY_P3: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06)),
}
_D65 = (0.3127, 0.329)
_WHITE_NITS, _PEAK_NITS = 203, 1000  # of paper in HDR, by BT.2408, and of the display that it is made for
_KNEE = 0.8  # the share of white up to which light is kept as it is
_TABLE_SIDE = 65


class Cicp(NamedTuple):
    primaries: int
    transfer: int

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (_PQ, _HLG)

    @property
    def needs_conversion(self) -> bool:
        """Older television's colours are so near to sRGB that players show them as they are."""
        return self.is_hdr or self.primaries in (_BT2020, _DISPLAY_P3)

    def to_srgb(self, picture: PIL.Image.Image) -> PIL.Image.Image:
        """It keeps transparency."""
        if not self.needs_conversion:
            return picture
        picture = picture.convert("LA") if picture.mode == "La" else picture
        return picture.convert("RGBA" if picture.has_transparency_data else "RGB").filter(_table(self))


@lru_cache(maxsize=4)
def _table(cicp: Cicp) -> ImageFilter.Color3DLUT:
    levels = np.linspace(0, 1, _TABLE_SIDE)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    light = _light(np.stack([red, green, blue], -1).reshape(-1, _TABLE_SIDE, 3), cicp.transfer)
    primaries = cicp.primaries if cicp.primaries in _CHROMATICITIES else _BT2020
    light = (light @ np.linalg.solve(_to_xyz(_BT709), _to_xyz(primaries)).T).clip(0)
    if cicp.is_hdr:
        from foveal.media.ffmpeg import tone_mapped

        light = tone_mapped(light, knee=_KNEE, peak=_PEAK_NITS / _WHITE_NITS)
    light = light.clip(0, 1)
    srgb = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, srgb.astype(np.float32).ravel())


def _light(signal: _Colours, transfer: int) -> _Colours:
    """What a display gives off, where white is 1."""
    light: _Colours
    if transfer == _PQ:
        power = signal ** (32 / 2523)
        share = ((power - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
        light = share * 10_000 / _WHITE_NITS
    elif transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        luminance = scene @ _to_xyz(_BT2020)[1]
        light = scene * luminance[..., None] ** 0.2 * _PEAK_NITS / _WHITE_NITS
    else:  # As for sRGB's own primaries, the curve of any ordinary signal is taken to be sRGB's.
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light


def _to_xyz(primaries: int) -> NDArray[np.float64]:
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*_CHROMATICITIES[primaries], _D65)]).T
    matrix: NDArray[np.float64] = columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3])
    return matrix
