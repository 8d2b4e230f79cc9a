"""The generation workload. It compares every step's logits, since a wrong kernel often still picks a likely token."""

import copy

import torch
from torch import Tensor

import fasttx
from fasttx.bench import zoo
from fasttx.bench.rows import Case, Contender, Setting

PROMPT_LENGTH = NEW_TOKEN_COUNT = 32
# Smaller weights make attention almost uniform, and larger ones amplify stock's rounding. Either would hide a fault.
INITIALIZER_RANGE = 0.04


def make_decode_case(model_name: str, batch_size: int, setting: Setting) -> Case:
    """Return a case whose references are stock's forward on the tokens that the last answer generated."""
    head = "LMHeadModel" if model_name == "gpt2" else "ForCausalLM"
    stock = zoo.shared(model_name, head, setting, zoo.dtype(setting), initializer_range=INITIALIZER_RANGE)
    lengths = [setting.size(PROMPT_LENGTH, 8)] * setting.size(batch_size, 2)
    new_token_count = setting.size(NEW_TOKEN_COUNT, 18)
    timed_prompt, capture_prompt, checked_prompt = (zoo.batch(lengths, setting.device) for _ in range(3))
    options = {"max_new_tokens": new_token_count, "eos_token_id": None, "pad_token_id": 0}
    checked_sequences = slice(None, None, max(len(lengths) - 1, 1))  # the first and the last
    generated: dict[str, Tensor] = {}

    def build_contender() -> Contender:
        model = fasttx.accelerate(copy.deepcopy(stock))

        def compute_logits() -> list[Tensor]:
            for prompt in (checked_prompt,) if generated else (capture_prompt, checked_prompt):
                output = model.generate(**prompt, **options, return_dict_in_generate=True, output_logits=True)
            generated["ids"] = output.sequences[checked_sequences]
            return [torch.stack(output.logits, 1)[checked_sequences]]

        return Contender(lambda: model.generate(**timed_prompt, **options), compute_logits)

    @torch.no_grad()
    def compute_reference(model: zoo.Pretrained) -> list[Tensor]:
        return [model(generated["ids"][:, :-1], use_cache=False).logits[:, -new_token_count:]]

    return Case(
        {"fasttx": build_contender},
        lambda: compute_reference(stock),
        lambda: zoo.in_float64(compute_reference, stock),
        calls=1,
        model=True,
        labels=["logits"],
    )
