"""Accelerates and restores Hugging Face models. Importing this imports transformers."""

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from fasttx.adapters import generic, sentence
from fasttx.adapters.base_model import FusedBase
from fasttx.adapters.family import at
from fasttx.adapters.generate import FusedGenerator
from fasttx.adapters.heads import FusedHead
from fasttx.adapters.layer import FusedLayer
from fasttx.adapters.member import identify, is_base_model, is_task_model, iter_modules_outside_bases
from fasttx.adapters.swap import stock_class, swap
from fasttx.runtime.state import Settings, State, set_state, start_state, state_of


def accelerate(module: nn.Module, settings: Settings, inside_generic: bool) -> tuple[Settings, bool] | None:
    """Accelerate `module` itself. Gives the last two arguments for its children, or None if it has seen to them."""
    cls = stock_class(module)
    family, name = identify(cls)
    if family is not None and is_base_model(module):
        start_state(module, settings)
        swap(module, FusedBase)
        for layer in at(module, family.stack).modules():
            if identify(stock_class(layer)) == (family, family.layer) and "forward" not in vars(layer):
                swap(layer, FusedLayer)
        return None
    if not isinstance(module, PreTrainedModel):
        if generic.is_rms_norm(cls):
            swap(module, generic.FusedRMSNorm)
        elif sentence.is_sentence_model(cls):
            swap(module, sentence.MaskedPooling)
        return settings, inside_generic
    if name is not None and not name.endswith("PreTrainedModel"):
        start_state(module, settings)
        swap(module, FusedGenerator if isinstance(module, GenerationMixin) else FusedHead)
    elif not inside_generic and not is_base_model(module.base_model):
        set_state(module, generic.GenericState(settings))
        generic.fuse_attention(list(iter_modules_outside_bases(module)))
        inside_generic = True
    elif is_task_model(module):
        set_state(module, State(settings))
    # Its loss or pooling may read padded positions, so its base model leaves out only those that it is told to.
    return settings._replace(skip_padding=False) if is_task_model(module) else settings, inside_generic


def restore(module: nn.Module) -> None:
    if isinstance(state_of(module), generic.GenericState):
        generic.restore_attention(list(module.modules()))
