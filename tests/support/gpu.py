"""The GPU for tests. Without an adapter they are skipped, except in CI, where they fail."""

from support.oracles import absent

from llathe.backends.gpu import GpuBackend, list_adapters

UNUSED_FEATURES = {"gpu": "", "gpu-plain": "f16,subgroups"}
GPUS = list(UNUSED_FEATURES)


def require_gpu():
    if not list_adapters():
        absent("there is no GPU adapter: install the gpu extra, and a driver such as lavapipe")


def open_gpu(name="gpu"):
    require_gpu()
    return GpuBackend(UNUSED_FEATURES[name])
