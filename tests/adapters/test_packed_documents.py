"""Batches in which a collator has packed several documents into a row."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_models import assert_fused, assert_same_gradients, assert_same_outputs, run_all, tiny, trio

import fasttx
from fasttx.adapters import arguments, base_model
from fasttx.adapters import transformers_internals as internals
from fasttx.ops.backends import choose_backend
from fasttx.runtime.plan import Needs
from fasttx.runtime.state import describe
from fasttx.runtime.unsupported import Unsupported


def flattened(lengths=(9, 3, 8)):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    return collator([{"input_ids": torch.randint(5, 100, (n,)).tolist()} for n in lengths])


def as_trl_packs():
    """Rows that are packed alike, and bounds that run through all of them and end in empty documents."""
    inputs = flattened((7, 3, 4, 6))
    inputs |= {name: inputs[name].view(2, 10) for name in ("input_ids", "labels", "position_ids", "seq_idx")}
    return inputs | dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), F.pad(inputs["cu_seq_lens_q"], (0, 11), value=20))


def train(model, inputs):
    output = model(**inputs)
    output.loss.backward()
    return output


def under_flash_attention(model):
    """fasttx stands in for that package, so it need not be installed."""
    internals.set_attention_name(model.config, "flash_attention_2")
    return model


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("make", [flattened, as_trl_packs])
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "MistralForCausalLM"])
def test_under_sdpa_the_positions_decide_unless_there_is_a_cache(cpu, name, make, use_cache):
    models = trio(tiny(name).train())
    assert_same_outputs(run_all(models, make() | {"use_cache": use_cache}, train))
    assert_same_gradients(models)
    assert_fused(models[0])


@pytest.mark.parametrize("extra", [{}, {"use_cache": True}, {"attention_mask": 1}], ids=str)
@pytest.mark.parametrize("rule", ["bounds", "bounds of several rows", "positions"])
def test_under_flash_attention_documents_stay_apart_with_a_cache_too(cpu, rule, extra):
    models, inputs = trio(tiny("MistralForCausalLM").train()), as_trl_packs() if "rows" in rule else flattened()
    under_flash_attention(models[0])
    ours = {name: x for name, x in inputs.items() if rule != "positions" or not name.startswith("cu_")}
    ours |= {"attention_mask": torch.ones_like(inputs["input_ids"])} if "attention_mask" in extra else extra

    def step(model, inputs):
        return train(model, ours if model is models[0] else inputs | {"use_cache": False}).logits

    assert_same_outputs(run_all(models, inputs, step))
    assert_same_gradients(models)
    assert_fused(models[0])


def document_starts(inputs):
    base = under_flash_attention(fasttx.accelerate(tiny("LlamaModel")))
    d = describe(base, base_model.read)
    batch = arguments.read_batch(base, inputs, d, Needs(), choose_backend(d.stack.like), use_cache=False, cache=None)
    return None if batch.summary.document_starts is None else batch.summary.document_starts.tolist()


def test_under_flash_attention_padding_overrules_the_bounds_and_those_the_positions(cpu):
    inputs = flattened() | {"position_ids": torch.arange(20)[None] % 5}
    assert document_starts(inputs) == [0, 9, 12]
    assert document_starts(inputs | {"max_length_q": None}) == [0, 5, 10, 15]
    assert document_starts(inputs | {"attention_mask": (torch.arange(20) < 19)[None]}) is None


@pytest.mark.parametrize(
    "change",
    [
        {"cu_seq_lens_k": torch.tensor([0, 8, 12, 20])},
        {"max_length_q": 8},
        *(
            dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor(bounds))
            for bounds in ([0, 9, 12, 19], [0, 9, 12, 21], [0, 9, 6, 12, 20], [3, 9, 12, 20], [[0, 9, 12, 20]])
        ),
    ],
)
def test_bounds_that_describe_no_documents_are_left_to_flash_attention(cpu, change):
    with pytest.raises(Unsupported, match="packed documents in a way that is not fused"):
        document_starts(flattened() | change)
