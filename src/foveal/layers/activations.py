"""The names that configs give to activations."""

from foveal.errors import CheckpointError
from foveal.ops.backend import Activation

_BY_CONFIG_NAME: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


def activation_named(name: str) -> Activation:
    if name not in _BY_CONFIG_NAME:
        raise CheckpointError(
            f"hidden_act={name!r} is not supported (supported: {', '.join(_BY_CONFIG_NAME)})."
        )
    return _BY_CONFIG_NAME[name]
