"""The `forward` of a head onto the vocabulary, with the projection and the loss on the rows that count."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from fasttx.adapters import transformers_internals as internals
from fasttx.adapters.absent_logits import AbsentLogits
from fasttx.adapters.base_model import BaseCall, call_base
from fasttx.adapters.family import Global, LanguageHead, at
from fasttx.adapters.head_reading import HeadDescription
from fasttx.ops.backends import Backend, choose_backend
from fasttx.ops.dispatch import autocast_dtype
from fasttx.ops.linear import Weights
from fasttx.reference.loss import Labels, soft_cap
from fasttx.runtime.packing import Layout
from fasttx.runtime.plan import Needs
from fasttx.runtime.read_rows import find_true_indices
from fasttx.runtime.stack import as_projection
from fasttx.runtime.summary import Indices

_FORWARDED_FIELDS = (internals.CACHE, "hidden_states", "attentions", "cross_attentions")


def _labelled_rows(call: BaseCall, at_most: float) -> Tensor | None:
    """The flat positions with a label, if the host knows their number and they are `at_most` that share of all."""
    summary, labelled = call.batch.summary, call.plan.needs.labelled
    if summary is None or labelled is None or summary.labels > at_most * labelled.numel():
        return None
    return find_true_indices(labelled, summary.labels)


def _select(x: Tensor, labels: Labels, rows: Tensor | None) -> tuple[Tensor, Labels]:
    if rows is None:
        return x, labels
    return x.index_select(0, rows), labels._replace(target=labels.target.index_select(0, rows))


def _transform(model: PreTrainedModel, head: LanguageHead, x: Tensor) -> Tensor:
    for step in head.transform:
        x = (getattr(model.fasttx_definitions, step.name) if isinstance(step, Global) else at(model, step))(x)
    return x


def _logits(model: PreTrainedModel, d: HeadDescription, call: BaseCall, kept: int, backend: Backend) -> Tensor:
    """`kept` is stock's `logits_to_keep`."""
    x, layout = call.output.last_hidden_state, call.plan.layout
    if kept:
        x, layout = x[:, -kept:], Layout()
    rows = x.flatten(0, 1) if layout.packing is None else layout.packing.pack(x)[: layout.packing.tokens]
    rows, decoder = _transform(model, model.fasttx_head, rows), as_projection(d.decoder)  # type: ignore[arg-type]
    logits = backend.vocabulary_logits(rows, *decoder) if isinstance(decoder, Weights) else decoder(rows)
    logits = soft_cap(logits, d.softcap)
    return layout.output(logits.unflatten(0, x.shape[:2]) if layout.packing is None else logits).contiguous()


def _losses_alone(
    model: PreTrainedModel, d: HeadDescription, call: BaseCall, labels: Labels, backend: Backend
) -> Tensor:
    x, labels = _select(call.output.last_hidden_state.flatten(0, 1), labels, _labelled_rows(call, at_most=0.99))
    labels = labels._replace(softcap=d.softcap)
    x, decoder = _transform(model, model.fasttx_head, x), as_projection(d.decoder)  # type: ignore[arg-type]
    return (
        backend.row_losses(x, *decoder, labels)
        if isinstance(decoder, Weights)
        else backend.cross_entropy(decoder(x), labels)
    )


def language_forward(
    model: PreTrainedModel,
    d: HeadDescription,
    arguments: dict[str, Any],
    needs: Needs,
    labels: Labels | None,
    loss_only: bool,
) -> Any:
    """Stock's output. `labels` has a target for each flat position, after any shift."""
    head = model.fasttx_head
    passed = {name: value for name, value in arguments.items() if name not in ("labels", "logits_to_keep")}
    sentence_label = None if head.next_sentence is None else passed.pop(head.next_sentence.label, None)
    if labels is not None and not head.caches_with_labels:
        passed["use_cache"] = False
    if head.next_sentence is not None and sentence_label is None:
        labels = None
    if labels is not None and needs.labelled is not None:
        needs = needs._replace(
            indices=(Indices("labels", labels.target.view_as(needs.labelled) * needs.labelled, d.classes),)
        )
    if loss_only := loss_only and labels is not None:
        needs = needs._replace(padding="unread" if needs.padding == "stock" else needs.padding, only_labelled=True)
    output_class = getattr(model.fasttx_definitions, head.output)
    has_cache_field = hasattr(output_class, internals.CACHE)  # a masked-token head drops the cache of a decoder
    call = call_base(model.base_model, (), passed, needs, keeps_cache=has_cache_field and not loss_only)

    base, x = call.output, call.output.last_hidden_state
    backend, kept = choose_backend(x), arguments.get("logits_to_keep", 0)
    fields = {name: base[name] for name in _FORWARDED_FIELDS if name in base and hasattr(output_class, name)}
    fields[head.logits] = logits = AbsentLogits() if loss_only else _logits(model, d, call, kept, backend)
    if labels is not None:
        if isinstance(logits, Tensor):  # from the very tensor that is handed out, so that it gets its gradient
            losses = backend.cross_entropy(*_select(logits.flatten(0, 1), labels, _labelled_rows(call, at_most=0.5)))
        else:
            losses = _losses_alone(model, d, call, labels, backend)
        count = arguments.get("num_items_in_batch") if head.uses_loss_function else None
        count = (labels.target != labels.ignore_index).sum() if count is None else count
        loss = losses.sum() / (count.to(x.device) if isinstance(count, Tensor) else count)
        fields["loss"] = loss if head.uses_loss_function or autocast_dtype(x) else loss.to(x.dtype)
    if head.next_sentence is not None:
        fields[head.next_sentence.logits] = scores = at(model, head.next_sentence.classifier)(base.pooler_output)
        if labels is not None and sentence_label is not None:
            fields["loss"] = fields["loss"] + F.cross_entropy(scores.view(-1, 2), sentence_label.view(-1))
    return output_class(**fields)
