"""A user's own kernels, named as `module:Class`."""

import os
import sys
from importlib import import_module

import torch

from tqconf.spec.attention import Kernels, Layer
from tqconf.spec.target import Target


class ExternalSubject:
    def __init__(self, target: Target) -> None:
        module_name, class_name = target.subject.split(":")
        sys.path.append(os.getcwd())
        self._module = import_module(module_name)
        self._kernels_class = getattr(self._module, class_name)
        self.presets = tuple(getattr(self._kernels_class, "presets", ()))
        self._device = torch.device(target.device)

    def describe(self) -> dict[str, str]:
        return {"path": str(self._module.__file__)}

    def kernels(self, layer: Layer) -> Kernels:
        kernels: Kernels = self._kernels_class(layer, self._device)
        return kernels
