"""A release of transformers newer than the tested ones may change a `forward` that fasttx restates.

Under such a release, each class is compared with stock once, as a tiny model on a tiny input.
"""

import copy
import threading
from collections.abc import Callable

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from fasttx.adapters import transformers_internals as internals
from fasttx.runtime.interrupts import call_in_worker_thread
from fasttx.runtime.state import state_of
from fasttx.runtime.unsupported import Unsupported
from fasttx.torch_internals import assume_constant_result

_VOCABULARY, _LAYERS = 32, 3
_lock = threading.RLock()
_agrees: dict[type, bool] = {}


def _tiny_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """The user's own settings, at the smallest size. Heads keep their width, which rotary settings depend on."""
    tiny = copy.deepcopy(config)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    grouped = getattr(config, "num_key_value_heads", config.num_attention_heads) < config.num_attention_heads
    sizes = {
        **dict.fromkeys(("hidden_size", "embedding_size", "pooler_hidden_size"), 2 * head_dim),
        **dict.fromkeys(("intermediate_size", "n_inner", "hidden_dim"), 24),
        "vocab_size": _VOCABULARY,
        "num_attention_heads": 2,
        "num_key_value_heads": 2 - grouped,
        "num_hidden_layers": min(config.num_hidden_layers, _LAYERS),
        "num_hidden_groups": 1,
        "local_attention": 4,
        "initializer_range": head_dim**-0.5,
    }
    for name, size in sizes.items():
        if hasattr(tiny, name):
            setattr(tiny, name, size)
    for name, value in list(vars(tiny).items()):
        if name.endswith("_token_id") and value is not None:
            setattr(tiny, name, 1)
        elif name in ("layer_types", "no_rope_layers") and value is not None:
            setattr(
                tiny, name, sorted(value, key=value.count)[:1] + value[: tiny.num_hidden_layers - 1]
            )  # rarest first
        elif name == "sliding_window" and value is not None:
            tiny.sliding_window = 4
    tiny.pad_token_id, tiny.return_dict, tiny.output_attentions = 1, True, False
    internals.set_attention_name(tiny, "eager" if internals.attention_name(config) == "eager" else "sdpa")
    return tiny


def _compare(model: PreTrainedModel, switch_on: Callable[[PreTrainedModel], None]) -> None:
    tiny = type(model)(_tiny_config(model.config)).float().eval()  # without a state, it runs stock code
    for vector in (p for p in tiny.parameters() if p.dim() == 1):
        vector.add_(torch.randn_like(vector), alpha=0.2)
    mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    inputs = {"input_ids": torch.randint(2, _VOCABULARY, mask.shape).masked_fill(mask == 0, 1), "attention_mask": mask}
    if hasattr(getattr(model, "fasttx_head", None), "decoder"):
        inputs["labels"] = inputs["input_ids"].masked_fill(mask == 0, -100)
    elif "MultipleChoice" in model.fasttx_name:
        inputs = {name: x[None] for name, x in inputs.items()}
    expected = tiny(**inputs)
    switch_on(tiny)
    outputs = [{name: x for name, x in out.items() if torch.is_tensor(x)} for out in (tiny(**inputs), expected)]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    if (state := state_of(tiny.base_model)) is None or not state.tokens_computed:
        raise Unsupported("the tiny copy ran stock code, which shows nothing")


@assume_constant_result
def _was_found_to_agree(stock: type) -> bool:
    """Nothing can be compared while torch.compile traces. `accelerate` and any eager call do it before."""
    return _agrees.get(stock, False)


def _gives_same_answers(model: PreTrainedModel, switch_on: Callable[[PreTrainedModel], None]) -> bool:
    key = model.fasttx_stock
    with _lock:
        if key not in _agrees:
            _agrees[key] = True  # for the tiny model itself
            try:
                with (
                    torch.random.fork_rng(devices=[]),
                    torch.device("cpu"),
                    torch.autocast("cpu", enabled=False),
                    torch.inference_mode(False),
                    torch.no_grad(),
                ):
                    _compare(model, switch_on)
            except Exception:  # a model that cannot be compared cannot be trusted either
                _agrees[key] = False
            except BaseException:
                del _agrees[key]
                raise
        return _agrees[key]


def require_same_answers(model: PreTrainedModel, switch_on: Callable[[PreTrainedModel], None]) -> None:
    """`switch_on` makes a fresh instance of the model's accelerated class run fused."""
    if internals.VERSION <= internals.NEWEST_TESTED:
        return
    if torch.compiler.is_compiling():
        agrees = _was_found_to_agree(model.fasttx_stock)
    else:  # no interrupt reaches that thread, so none leaves the generator forked or a provisional result cached
        agrees = call_in_worker_thread(lambda: _gives_same_answers(model, switch_on))
    if not agrees:
        tested = ".".join(map(str, internals.NEWEST_TESTED))
        raise Unsupported(
            f"under transformers {transformers.__version__} a tiny copy of it did not give stock's answers; "
            f"update fasttx, or install transformers {tested}"
        )
