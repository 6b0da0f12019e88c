"""MiniCPM-V 2.6."""

from foveal.models.family import Family
from foveal.models.minicpmv.model import load
from foveal.models.minicpmv.processor import MiniCpmVProcessor

FAMILIES = {"MiniCPMV": Family(MiniCpmVProcessor, load)}
