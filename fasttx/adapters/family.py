"""How a family of Hugging Face models is described: where its parts live, as attribute paths.

Each `classes` table names the containers whose `forward` fasttx restates, and the class that each must be.
"{}" in such a name stands for the family's prefix, as "Bert" does in "BertAttention", and "*" in a path for any index.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from fasttx.runtime.inspector import Inspector
from fasttx.runtime.stack import Disentangled, RelativeBias
from fasttx.torch_internals import children


def at(module: nn.Module, path: str | None) -> Any:
    if path is None:
        return None
    for name in path.split("."):
        child = children(module).get(name) if isinstance(module, nn.Module) else None
        module = getattr(module, name) if child is None else child
    return module


@dataclass(frozen=True)
class Embeddings:
    """Paths from the base model. A model may have None for its table of positions or of types."""

    words: str
    positions: str | None = None
    types: str | None = None
    norm: str | None = None
    dropout: str | None = None
    module: str | None = None  # the module that holds all of these, if there is one
    position_ids: str | None = None  # buffers with the positions and types of a call that gives none
    token_type_ids: str | None = None
    types_are_zero: bool = False  # in a call that gives none
    adds_positions: str | None = None  # a switch for the table of positions
    inner_projection: str | None = None  # before the norm; if a model has one, `module` is called
    projection: str | None = None  # onto the layers' width, if a model has one
    default_positions: Callable[[Any, Tensor], Tensor] | None = None  # from `module` and the ids or vectors


@dataclass(frozen=True)
class Layers:
    """Paths from a layer. Several projections count as their outputs side by side."""

    classes: dict[str, str]
    pre_norm: bool
    attention: str  # the module whose training flag rules the attention dropout
    qkv: tuple[str, ...]
    out: str
    attention_norm: str
    up: tuple[str, ...]
    activation: str
    down: str
    feed_forward_norm: str
    head_size: str
    attention_dropout: str  # a number, or a module whose `p` is read
    scale: str | Callable[[Any], float] | None = None  # a path, or from the layer; head_size ** -0.5 without it
    groups: str | None = None  # query heads for each key head, where stock reads that
    sizes: dict[str, Literal["query width", "heads", "key heads"]] = field(default_factory=dict)  # likewise
    by_head: bool = False  # the one projection gives each head's q, k and v together
    q_norm: str | None = None  # of each head
    k_norm: str | None = None
    softcap: str | None = None
    # From the base model, the layer, the reading and the layer's path.
    relative: Callable[[Any, Any, Inspector, str], RelativeBias | Disentangled | None] | None = None
    rotates: str | None = None  # a switch for the rotary positions
    parallel: str | None = None  # a switch: both sublayers read the layer's input
    attention_out_norm: str | None = None  # of a sublayer's result, before it is added
    feed_forward_out_norm: str | None = None
    gated: bool = False  # activation(first half of `up`) * second half
    out_dropout: str | None = None
    inner_dropout: str | None = None
    down_dropout: str | None = None
    # How many keys a query sees before it, and in an encoder after it, from the config, the layer and its index.
    window: Callable[[Any, Any, int], int | None] = lambda config, layer, index: None
    unset: tuple[str, ...] = ()  # switches of stock's that the block does not have


@dataclass(frozen=True)
class Head:
    """What a task model reads of its base model's positions. Paths are from the task model.

    "first" pools column 0, and "masked" pools under the mask. "last" scores every token and shows the last.
    "tokens" has an output for each position, and "all" a loss that depends on padded positions too.
    """

    reads: Literal["first", "last", "masked", "tokens", "all"]
    classes: dict[str, str] = field(default_factory=dict)  # an entry counts if the family has that class
    settings: dict[str, object] = field(default_factory=dict)  # attributes, and the values under which that holds
    before_pooling: tuple[str, ...] = ()  # modules that see every position
    masks_loss: bool = False  # with "tokens": the mask, and no label, says which positions count


class NextSentence(NamedTuple):
    """A second loss, on the pooled output."""

    classifier: str
    label: str = "next_sentence_label"
    logits: str = "seq_relationship_logits"


class Pooler(NamedTuple):
    """activation(dense(column 0)). Paths are from the base model, which may have None for the first."""

    module: str | None = "pooler"  # None where the base model calls the other two itself
    dense: str = "pooler.dense"
    activation: str = "pooler.activation"


class Global(NamedTuple):
    """A function in the family's module."""

    name: str


@dataclass(frozen=True)
class LanguageHead(Head):
    """A head onto the vocabulary."""

    reads: Literal["tokens"] = "tokens"
    decoder: str = "lm_head"
    transform: tuple[str | Global, ...] = ()  # applied in turn before the decoder
    causal: bool = False
    output: str = "MaskedLMOutput"  # in the family's module
    logits: str = "logits"
    next_sentence: NextSentence | None = None
    caches_with_labels: bool = True
    uses_loss_function: bool = False  # the model's own, with num_items_in_batch and a loss in fp32
    loss_module: str | None = None  # a CrossEntropyLoss that the model keeps
    softcap: str | None = None  # of the logits


@dataclass(frozen=True)
class Family:
    module: str  # where transformers defines it
    base: str  # class names
    layer: str
    output: str
    embeddings: Embeddings
    stack: str  # path of the list of layers
    layers: Layers
    classes: dict[str, str] = field(default_factory=dict)
    # A task model that is not listed reads "all". A function chooses the head by the task model's attributes.
    heads: dict[str, Head | Callable[[Any], Head]] = field(default_factory=dict)
    others: tuple[str, ...] = ()  # models in `module` that are not built around `base` alone
    order: Callable[[Any], list[str]] | None = None  # from the base model, the layers' paths if they are not `stack`'s
    causal: Callable[[Any], bool] = lambda config: False
    has_decoder_forward: bool = (
        False  # it treats `use_cache` and packed documents as a decoder does, even where it is none
    )
    readers: dict[str, Callable[[Any], Any]] = field(default_factory=dict)  # for its own classes; see `READERS`
    final_norm: str | None = None
    convolution: Callable[[Any, Inspector], Any] = lambda base, inspector: None  # reads that of a `Stack`
    pooler: Pooler | None = None
    rotary: str | None = None  # path of the module with the frequencies
    rotary_kind: Callable[[Any, Any, int], str | None] = lambda config, layer, index: None  # of a layer's frequencies
    partial_rotary: bool = False  # whether they may leave some of a head as it is
    # Older models have attention code of their own, and their `forward` collects the outputs itself.
    is_self_contained: bool = False
    blanks_padding: bool = False  # see `PaddedQueries`
    unsupported: Callable[[Any], str | None] = lambda config: None

    def class_name(self, template: str) -> str:
        return template.replace("{}", self.base[: -len("Model")])

    def origin(self, template: str) -> str:
        return f"{self.module}.{self.class_name(template)}.forward"


def task_heads(prefix: str, pooled: Literal["first", "last", "masked"]) -> dict[str, Head | Callable[[Any], Head]]:
    """The heads that most families have, by transformers' naming."""
    return {
        f"{prefix}ForSequenceClassification": Head(pooled, classes={"classifier": "{}ClassificationHead"}),
        f"{prefix}ForMultipleChoice": Head(pooled),
        f"{prefix}ForTokenClassification": Head("tokens", classes={"head": "{}PredictionHead"}),
        f"{prefix}ForQuestionAnswering": Head("all"),
    }
