"""A model as the runner sees it. A description holds the model's own parameters, never copies or views of them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from fasttx.ops.linear import Opaque, Projection, Weights
from fasttx.reference.attention import Options
from fasttx.reference.norm import NO_NORM, Norm
from fasttx.runtime.graphs import GraphCache
from fasttx.runtime.programs import ProgramCache


class WeightsView(NamedTuple):
    """A projection stored [in, out], or some rows of one. The view is taken in each call, for autograd to see."""

    weight: Tensor
    bias: Tensor | None
    transposed: bool = False
    rows: tuple[int, int] | None = None


# An `Opaque` part is a module that is known to treat each token alone, such as a LoRA layer. It is called as it is.
Linear = Weights | WeightsView | Opaque
NormPart = Norm | Opaque


def as_projection(linear: Linear) -> Projection:
    if not isinstance(linear, WeightsView):
        return linear
    weight, bias = linear.weight.T if linear.transposed else linear.weight, linear.bias
    if linear.rows is None:
        return Weights(weight, bias)
    first, end = linear.rows
    return Weights(weight[first:end], None if bias is None else bias[first:end])


class RelativeBias(NamedTuple):
    """A learned number for each head and each bucket of the distance from a query to a key, as in T5 and MPNet."""

    buckets: Tensor  # as `Options` has them
    table: Tensor  # [buckets, heads]


class Disentangled(NamedTuple):
    """DeBERTa's scores: a query also meets the key of their distance's embedding, and a key meets its query."""

    buckets: Tensor
    near_buckets: Tensor  # 2 n down to 0, where each distance up to n has an embedding to itself
    embeddings: Tensor  # [buckets, width], with distance 0 in the middle
    norm: NormPart
    dropout_p: float
    keys: Linear | None
    queries: Linear | None


class Attention(NamedTuple):
    qkv: tuple[Linear, ...]  # side by side they give q, k and v; in cross attention, q and then k with v
    out: Linear
    norm: NormPart
    head_dim: int
    kv_heads: int
    options: Options  # the scale, window and dropout
    out_dropout_p: float
    out_norm: NormPart = NO_NORM  # of the sublayer's result, before it is added
    relative: RelativeBias | Disentangled | None = None
    # These three are for layers with rotary positions.
    q_norm: NormPart = NO_NORM  # of each head
    k_norm: NormPart = NO_NORM
    by_head: bool = False  # one projection gives each head's q, k and v together


class FeedForward(NamedTuple):
    up: tuple[Linear, ...]
    activation: str | Opaque
    gated: bool  # activation(first half of `up`) * second half
    down: Linear
    norm: NormPart
    dropout_p: tuple[float, float]  # after the activation, and after `down`
    out_norm: NormPart = NO_NORM


class Layer(NamedTuple):
    pre_norm: bool
    attention: Attention
    feed_forward: FeedForward
    cross_attention: Attention | None = None
    parallel: bool = False  # with `pre_norm`: both sublayers read the layer's input


# The block, bound to one call: from a layer's input to its output, followed by any keys, values and weights.
BoundBlock = Callable[[Tensor, Layer], tuple[Tensor | None, ...]]


class LayerModule(NamedTuple):
    """A layer that checkpointing or FSDP wraps. `call` runs the block inside that wrapper."""

    call: Callable[[Tensor, BoundBlock], tuple[Tensor | None, ...]]


class Rotary(NamedTuple):
    inv_freq: Tensor
    scale: float


class Table(NamedTuple):
    weight: Tensor
    padding_idx: int | None
    scale: Tensor | None = None


class Embedding(NamedTuple):
    """dropout(norm(words + types + positions))."""

    words: Table
    types: Table | None
    positions: Table | None
    norm: Norm
    dropout_p: float
    position_ids: Tensor | None = None  # [1, n]: the position of each column, in a call that gives none
    token_type_ids: Tensor | None = None  # [1, n]: the type at each position, in a call that gives none
    types_are_zero: bool = False  # in a call that gives none. Without either, none is added.


# An embedding that has to be called, on the padded ids or vectors, types and positions.
EmbeddingModule = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]


class Stack(NamedTuple):
    like: Tensor  # no elements: it stands for the weights' device and dtype
    layers: tuple[Layer | LayerModule, ...]
    rotaries: tuple[Rotary | None, ...]  # one for each layer
    embedding: Embedding | EmbeddingModule | None = None
    final_norm: NormPart = NO_NORM
    projection: Linear | None = None  # from the embedding's width to the layers'
    # From the first layer's padded input and output, and the mask, to the second layer's input.
    convolution: Callable[[Tensor, Tensor, Tensor | None], Tensor] | None = None
    pooler: Weights | None = None  # a projection of column 0, which a CPU program makes too
    # These four are set only where no part is a module, whose state a recording could not see.
    graphs: GraphCache | None = None
    programs: ProgramCache | None = None
    trained: tuple[Tensor, ...] = ()  # the weights above that need a gradient
    may_widen: bool = False  # its matrices have one dtype, and its activations need not have it
    training: bool = False

    @property
    def reads_longest(self) -> bool:
        """Whether the layers do less work if they know a short bound on the sequences' lengths."""
        return isinstance(self.layers[0], Layer) and isinstance(self.layers[0].attention.relative, Disentangled)


def with_tensors[T](part: T, replacements: dict[int, Tensor]) -> T:
    """A description in which each tensor whose id is in `replacements` has been replaced."""
    if isinstance(part, tuple):
        fields = [with_tensors(field, replacements) for field in part]
        return type(part)(*fields) if hasattr(part, "_fields") else tuple(fields)  # type: ignore[return-value]
    return replacements.get(id(part), part)  # type: ignore[return-value]
