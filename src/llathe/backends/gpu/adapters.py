"""The GPUs that wgpu finds on this machine, and which of them to use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import field, replace
from functools import cache
from importlib.util import find_spec
from typing import Any

from llathe.errors import RequestError, require_extra
from llathe.frozen import Frozen

KINDS = {
    "DiscreteGPU": "discrete",
    "IntegratedGPU": "integrated",
    "Unknown": "unknown",
    "CPU": "software",
}
APIS = {"Metal": "Metal", "Vulkan": "Vulkan", "D3D12": "DirectX 12"}
"""Both under wgpu's names, and the most wanted first."""
FEATURES = {"f16": "shader-f16", "subgroups": "subgroup", "timestamps": "timestamp-query"}


class Adapter(Frozen):
    """`binding_bytes` is the most that a shader can address in one buffer."""

    name: str
    kind: str
    api: str
    driver: str
    features: tuple[str, ...]
    binding_bytes: int
    handle: Any = field(repr=False)

    def __str__(self) -> str:
        return f"{self.name} ({', '.join([self.kind, self.api, *self.features])})"

    def without(self, names: str) -> "Adapter":
        unwanted = set(names.replace(",", " ").split())
        if unknown := unwanted - FEATURES.keys():
            raise RequestError(f"the GPU's features are {', '.join(FEATURES)}, not {min(unknown)}")
        return replace(self, features=tuple(f for f in self.features if f not in unwanted))


@cache
def list_adapters() -> tuple[Adapter, ...]:
    """The best first. There are none without the gpu extra."""
    if not find_spec("wgpu"):
        return ()
    import wgpu

    with _quiet_mesa():
        found = wgpu.gpu.enumerate_adapters_sync()
    adapters = [_describe(handle) for handle in found if handle.info["backend_type"] in APIS]
    ranks = [*KINDS.values(), *APIS.values()]
    return tuple(sorted(adapters, key=lambda a: (ranks.index(a.kind), ranks.index(a.api))))


def choose_adapter(wanted: str) -> Adapter:
    """The best adapter whose description contains `wanted`."""
    require_extra("gpu", "wgpu", "the gpu device")
    if not (adapters := list_adapters()):
        raise RequestError(
            "no GPU was found: llathe needs a driver for Metal, Vulkan or DirectX 12"
        )
    for adapter in adapters:
        if wanted.lower() in str(adapter).lower():
            return adapter
    raise RequestError(
        f"LLATHE_GPU is {wanted!r}, but the GPUs are {'; '.join(map(str, adapters))}"
    )


@contextmanager
def _quiet_mesa() -> Iterator[None]:
    """Mesa's layer that puts the display's GPU first prints errors where there is no desktop.

    It stays on where there is one, and for a user who has given it settings.
    """
    names = ("XDG_RUNTIME_DIR", "NODEVICE_SELECT", "MESA_VK_DEVICE_SELECT", "DRI_PRIME")
    if quiet := not any(map(os.environ.get, names)):
        os.environ["NODEVICE_SELECT"] = "1"
    try:
        yield
    finally:
        if quiet:
            os.environ.pop("NODEVICE_SELECT", None)


def _describe(handle: Any) -> Adapter:
    info, limits = handle.info, handle.limits
    # Shaders index in 32 bits, and some drivers take those as signed.
    binding = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**31 - 1)
    return Adapter(
        name=info["device"],
        kind=KINDS.get(info["adapter_type"], "unknown"),
        api=APIS[info["backend_type"]],
        driver=info["description"],
        features=tuple(ours for ours, theirs in FEATURES.items() if theirs in handle.features),
        binding_bytes=binding,
        handle=handle,
    )
