import platform

_BY_MACHINE = {
    "x86_64": ["avx2", "winograd_avx2", "avx512", "winograd"],
    "aarch64": ["neon"],
    "arm64": ["neon"],
}

# Those built for this architecture, so that one which the processor lacks shows as skipped.
BUILT_SETS = ["portable", *_BY_MACHINE.get(platform.machine(), [])]
