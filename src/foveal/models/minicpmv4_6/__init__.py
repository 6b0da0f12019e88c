"""MiniCPM-V 4.6."""

from foveal.models.family import Family
from foveal.models.minicpmv4_6.model import load
from foveal.models.minicpmv4_6.processor import MiniCpmV46Processor

FAMILIES = {"MiniCPMV4_6ForConditionalGeneration": Family(MiniCpmV46Processor, load, has_cuda_kernels=False)}
