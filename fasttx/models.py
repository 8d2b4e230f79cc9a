"""`accelerate` and `restore`."""

import warnings
from types import ModuleType

from torch import nn

from fasttx.adapters import hugging_face_adapter
from fasttx.adapters.own_modules import route_calls
from fasttx.adapters.swap import stock_class, swap, swap_back
from fasttx.explanation import Explanation, explain, root_module
from fasttx.nn import STAND_INS
from fasttx.nn.stand_ins import HoldsStack, torch_class
from fasttx.runtime.checkpoints import change_model
from fasttx.runtime.provenance import has_own_forward
from fasttx.runtime.state import Settings, set_state, start_state

__all__ = ["Explanation", "accelerate", "explain", "restore", "root_module"]


def _accelerate(module: nn.Module, adapter: ModuleType | None, settings: Settings, inside_generic: bool) -> None:
    cls = stock_class(module)
    if (base := torch_class(cls)) is not None:
        is_ours = issubclass(cls, STAND_INS[base])
        if is_ours or not has_own_forward(cls, base):
            if issubclass(STAND_INS[base], HoldsStack):
                start_state(module, settings)
            if not is_ours:
                swap(module, STAND_INS[base])
    inherited = (settings, inside_generic) if adapter is None else adapter.accelerate(module, settings, inside_generic)
    for child in () if inherited is None else module.children():
        _accelerate(child, adapter, *inherited)


def accelerate[Model](
    model: Model, *, skip_padding: bool = False, loss_only: bool = False, graphs: bool = True
) -> Model:
    """Run `model` on fused kernels. It is changed in place and returned; its parameters stay its own.

    Args:
        skip_padding: Your word that outputs at padded positions go unread. They come back as zeros.
        loss_only: Your word that, in training mode with labels, only the loss is read.
        graphs: Whether CUDA graphs may be used.
    """
    root = root_module(model)

    def swap_classes() -> None:
        _accelerate(root, hugging_face_adapter(root), Settings(skip_padding, loss_only, graphs), False)
        route_calls(root)

    change_model(root, swap_classes)
    if not (explanation := explain(root)).fused:
        reasons = " ".join(f"{line}." for line in explanation.fallbacks) or "it has no module that fasttx knows"
        warnings.warn(f"fasttx fused nothing in {type(root).__name__}: {reasons}", stacklevel=2)
    return model


def _restore(root: nn.Module) -> None:
    adapter = hugging_face_adapter(root)
    for module in root.modules():
        if adapter is not None:
            adapter.restore(module)
        set_state(module, None)
        swap_back(module)


def restore[Model](model: Model) -> Model:
    """Undo `accelerate`, in place."""
    root = root_module(model)
    change_model(root, lambda: _restore(root))
    return model
