"""Full-size models with random weights, and batches for them."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from fasttx.bench.rows import Setting, fitted_lengths, lengths, padding_mask
from fasttx.float64 import exact_arithmetic

Batch = dict[str, Tensor]
type Pretrained = "transformers.PreTrainedModel"


def _shape(width: int, layers: int, heads: int, inner: int, **others: int) -> dict[str, int]:
    names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    return dict(zip(names, (width, layers, heads, inner), strict=True)) | others


class Architecture(NamedTuple):
    prefix: str  # of its classes
    sizes: dict[str, int] = {}  # noqa: RUF012  # what differs from their default config
    features: dict[str, Any] = {}  # noqa: RUF012  # the same, but kept at toy sizes
    cpu_layers: int | None = None  # a CPU gets so many of a large model's layers, and at most `CPU_WORDS` words


_TIED, _GROUPED = {"tie_word_embeddings": True}, "num_key_value_heads"
_DISENTANGLED = {
    "relative_attention": True,
    "position_buckets": 256,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_biased_input": False,
}
MODELS = {
    "bert": Architecture("Bert"),
    "bert-large": Architecture("Bert", _shape(1024, 24, 16, 4096)),
    "minilm": Architecture("Bert", _shape(384, 6, 12, 1536)),
    "roberta": Architecture("Roberta", {"max_position_embeddings": 514}),
    "camembert": Architecture("Camembert", {"max_position_embeddings": 514}),
    "distilbert": Architecture("DistilBert"),
    "modernbert": Architecture("ModernBert"),
    "mpnet": Architecture("MPNet", {"max_position_embeddings": 514}),
    "deberta-v3": Architecture("DebertaV2", _shape(768, 12, 12, 3072), _DISENTANGLED),
    "electra-small": Architecture("Electra"),
    "albert": Architecture("Albert", _shape(768, 12, 12, 3072)),
    "nomic-bert": Architecture("NomicBert"),
    "gte": Architecture("Gte", _shape(768, 12, 12, 3072, vocab_size=30528)),
    "eurobert": Architecture("EuroBert"),
    "gpt2": Architecture("GPT2"),
    "gpt2-xl": Architecture("GPT2", {"n_embd": 1600, "n_layer": 48, "n_head": 25}),
    "smollm2": Architecture("Llama", _shape(576, 30, 9, 1536, vocab_size=49152, **{_GROUPED: 3}), _TIED),
    "pythia-160m": Architecture("GPTNeoX", _shape(768, 12, 12, 3072)),
    "gemma3-270m": Architecture("Gemma3Text", _shape(640, 18, 4, 2048, sliding_window=512, **{_GROUPED: 1})),
    "qwen3-0.6b": Architecture("Qwen3", _shape(1024, 28, 16, 3072, **{_GROUPED: 8}), _TIED, cpu_layers=7),
    "gemma2-2b": Architecture("Gemma2", cpu_layers=2),
    "smollm3-3b": Architecture("SmolLM3", cpu_layers=2),
    "phi3-mini": Architecture("Phi3", cpu_layers=1),
    "mistral-7b": Architecture("Mistral", {}, _TIED, cpu_layers=1),
}
ENCODERS = (
    "distilbert",
    "roberta",
    "modernbert",
    "mpnet",
    "deberta-v3",
    "electra-small",
    "albert",
    "camembert",
    "nomic-bert",
    "gte",
    "eurobert",
)
LARGE = ("gpt2-xl", "gemma2-2b", "smollm3-3b", "phi3-mini", "mistral-7b")
DECODERS = ("smollm2", "pythia-160m", "gemma3-270m", "qwen3-0.6b", *LARGE[1:])
CPU_WORDS = 32000
_TOKENS_AT_ZERO = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
# The tokens and the longest row of the batches on which the CPU targets were set.
CPU_BATCHES = {(32, "sentences"): (307, 14), (8, "paragraphs"): (1077, 213)}


def cpu_name(name: str) -> str:
    layers = MODELS[name].cpu_layers
    return name if layers is None else f"{name} {layers} layer{'s' * (layers > 1)}"


def _class(prefix: str, suffix: str) -> Any:
    for name in (prefix + suffix, prefix.removesuffix("Text") + suffix):
        if hasattr(transformers, name):
            return getattr(transformers, name)
    raise ImportError(f"transformers {transformers.__version__} has no {prefix}{suffix}")


def build(name: str, head: str, setting: Setting, dtype: torch.dtype, **overrides: float) -> Pretrained:
    prefix, sizes, features, cpu_layers = MODELS[name]
    config = _class(prefix, "Config")
    if setting.tiny:
        sizes = _shape(32, 1, 2, 32, vocab_size=1000, **_TOKENS_AT_ZERO)
        sizes |= {key: size for key, size in ((_GROUPED, 1), ("head_dim", 16)) if hasattr(config, key)}
    elif cpu_layers is not None and setting.device.type != "cuda":
        sizes = sizes | {"num_hidden_layers": cpu_layers, "vocab_size": CPU_WORDS, **_TOKENS_AT_ZERO}
    torch.manual_seed(0)
    with setting.device:
        return _class(prefix, head)(config(**sizes, **features, **overrides)).to(dtype).eval()


_build_once = functools.lru_cache(maxsize=1)(build)


def shared(name: str, head: str, setting: Setting, dtype: torch.dtype, **overrides: float) -> Pretrained:
    """The very model of the row before, if that asked for the same. Nothing may change it."""
    model = _build_once(name, head, setting, dtype, **overrides)
    torch.manual_seed(0)  # the inputs must not depend on whether weights were just drawn
    return model


def dtype(setting: Setting) -> torch.dtype:
    return torch.bfloat16 if setting.device.type == "cuda" else torch.float32


def decoder(name: str, setting: Setting) -> Pretrained:
    """With weights large enough that its best token seldom ties with the next."""
    return shared(
        name, "LMHeadModel" if "gpt2" in name else "ForCausalLM", setting, dtype(setting), initializer_range=0.1
    )


def batch(counts: Sequence[int], device: torch.device) -> Batch:
    mask = padding_mask(counts, device).long()
    return {"input_ids": torch.randint(5, 1000, mask.shape, device=device) * mask, "attention_mask": mask}


def batch_lengths(size: int, kind: int | str, setting: Setting, sort: bool = False) -> list[list[int]]:
    """The batches of one round. With `sort`, the same texts in order of length."""
    on_gpu, size = setting.device.type == "cuda", setting.size(size, 3)
    count = 8 if on_gpu else 1 + isinstance(kind, str)
    if not on_gpu and isinstance(kind, str) and (size, kind) in CPU_BATCHES:
        every = [n for seed in range(count) for n in fitted_lengths(kind, size, *CPU_BATCHES[size, kind], seed)]
    else:
        every = [setting.size(n, 24) for n in lengths(kind, size * count)]
    every = sorted(every) if sort else every
    return [every[i * size : (i + 1) * size] for i in range(count)]


def label(size: int, kind: int | str) -> str:
    return f"{size} {kind}" if isinstance(kind, str) else f"{size}x{kind}"


def in_turn(call: Callable[[Batch], object], batches: Sequence[Batch]) -> Callable[[], object]:
    upcoming = itertools.cycle(batches)
    return lambda: call(next(upcoming))


def in_float64[Model: nn.Module](answer: Callable[[Model], list[Tensor]], model: Model) -> list[Tensor]:
    with exact_arithmetic(next(model.parameters()).device):
        return answer(copy.deepcopy(model).double())
