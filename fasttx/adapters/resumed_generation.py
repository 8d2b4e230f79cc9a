"""Finishes a generation whose model changed during the fast loop, with one call of the model for each token.

transformers' own loop cannot take over: it has no way to be told which rows have ended, or which ids are cached.
"""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fasttx.adapters import transformers_internals as internals
from fasttx.adapters.generation_request import Call

type StepOutputs = dict[str, tuple[Tensor, ...]]  # "logits" and "scores" of each token, as far as they are returned


def resume_generation(
    model: PreTrainedModel, call: Call, text: Tensor, outputs: StepOutputs, ended_rows: list[bool]
) -> tuple[Tensor, StepOutputs]:
    """Return `text` and `outputs`, extended until every row has ended. `call.inputs` is updated in place.

    `text` is `call.ids` followed by the new tokens so far. The cache in `call.inputs`, if any, lacks only the last one.
    """
    inputs = call.inputs
    internals.update_model_inputs(model, {}, inputs, text.shape[1] - call.ids.shape[1])
    has_ended = torch.tensor(ended_rows, device=text.device)
    has_end_tokens = any(hasattr(criterion, "eos_token_id") for criterion in call.criteria)
    padding_token = internals.padding_token(call.config) if has_end_tokens else None
    while not has_ended.all():
        new_length = 1 if inputs.get("use_cache") else None
        model_inputs = model.prepare_inputs_for_generation(text, next_sequence_length=new_length, **inputs)
        output = model(**model_inputs, return_dict=True)
        internals.update_model_inputs(model, output, inputs, 1)
        logits = output.logits[:, -1].to(text.device, torch.float32, copy=True)
        scores = call.processors(text, logits)
        outputs = {name: (*earlier, scores if name == "scores" else logits) for name, earlier in outputs.items()}
        tokens = torch.multinomial(scores.softmax(1), 1)[:, 0] if call.config.do_sample else scores.argmax(1)
        if padding_token is not None:
            tokens = torch.where(has_ended, padding_token.to(text.device), tokens)
        text = torch.cat([text, tokens[:, None]], 1)
        has_ended = has_ended | call.criteria(text, outputs.get("scores"))
        if call.streamer is not None:
            call.streamer.put(tokens.cpu())
    return text, outputs
