"""What fasttx knows of other libraries' models."""

import importlib
import sys
from types import ModuleType

from torch import nn


def hugging_face_adapter(root: nn.Module, part: str = "hugging_face") -> ModuleType | None:
    """A part of the adapter, if `root` holds anything from transformers. Importing it imports that library."""
    classes = {type(m) for m in root.modules()} if "transformers" in sys.modules else ()
    is_needed = any(base.__module__.startswith("transformers.") for cls in classes for base in cls.__mro__)
    return importlib.import_module(f"fasttx.adapters.{part}") if is_needed else None
