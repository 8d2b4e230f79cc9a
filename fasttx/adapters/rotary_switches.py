"""The lengths past which a model changes its rotary frequencies. One run of the fast loop stays on one side of each."""

from transformers import PreTrainedModel

from fasttx.adapters.family import at
from fasttx.runtime.unsupported import Unsupported


def _refuse(length: int) -> Unsupported:
    return Unsupported(
        f"a call may pass {length} tokens, where the model changes its rotary positions; "
        "ask for fewer new tokens to get the fast loop"
    )


def require_one_context(model: PreTrainedModel, cached: int, columns: int, new_tokens: int) -> None:
    """Phi-3 drops its cache when the text outgrows its first context. One that is still empty is no loss."""
    switch = getattr(model.config, "original_max_position_embeddings", None)
    if switch is not None and (cached or columns) <= switch < columns + new_tokens - 1:
        raise _refuse(switch)


def require_constant_frequencies(base: PreTrainedModel, longest: int, new_tokens: int) -> None:
    """From a prompt of `longest` tokens on. LongRoPE switches once, dynamic scaling at each token past a limit."""
    module, last = at(base, base.fasttx_family.rotary), longest + new_tokens - 1
    kinds, parameters = module.rope_type, module.config.rope_parameters
    for kind, own in [(kinds, parameters)] if isinstance(kinds, str) else [(kinds[x], parameters[x]) for x in kinds]:
        if kind == "longrope" and longest <= own["original_max_position_embeddings"] < last:
            raise _refuse(own["original_max_position_embeddings"])
        if "dynamic" in kind and last >= (limit := min(module.original_max_seq_len, module.max_seq_len_cached)):
            raise _refuse(limit)
