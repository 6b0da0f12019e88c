"""Any vision-language model of transformers': its processor and its tower, before one of our decoders.

The registry imports every folder, so this file imports nothing. `family.py` is the way in.
"""

FAMILIES: dict[str, object] = {}
