"""Class control for unconditional diffusers models, without retraining them.

The names of `__init__.pyi` are imported on first use, so that the command line answers before PyTorch has loaded.
"""

from importlib import import_module
from typing import Any

import lazy_loader

_public, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    # diffusers looks for these two in any package that a `model_index.json` names.
    return getattr(import_module("diffusers"), name) if name in ("ModelMixin", "SchedulerMixin") else _public(name)
