"""Importing this makes the CPU verl's accelerator. verl has a platform only for each kind of GPU and NPU."""

import types

import torch
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA

# With no devices, verl seeds no CUDA generator.
_ZEROS = {name: lambda *args: 0 for name in ("memory_allocated", "memory_reserved", "empty_cache", "device_count")}


class CPU(PlatformCUDA):
    device_name = "cpu"
    device_module = types.SimpleNamespace(mem_get_info=lambda: (0, 0), **vars(torch.cpu) | _ZEROS)

    def current_device(self):
        return torch.device("cpu")

    def communication_backend_name(self):
        return "gloo"


set_platform(CPU())
