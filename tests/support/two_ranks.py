"""Run under torchrun: DDP and FSDP2 give stock's gradients, and communicate while the backward still runs."""

import copy

import pytest
import quick_interpreter
import torch
import torch.distributed as dist
from tiny_models import batch, computed_tokens, tiny, token_labels
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fasttx
from fasttx.ops import dispatch

OPTIONS = {"skip_padding": True, "loss_only": True}


def layers_of(model):
    return next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))


def check_ddp(stock, inputs, expected):
    model, events = fasttx.accelerate(copy.deepcopy(stock), **OPTIONS), []
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.02)
    ddp.register_comm_hook(None, lambda state, bucket: (events.append("reduce"), allreduce_hook(state, bucket))[1])
    next(layers_of(model)[0].parameters()).register_hook(lambda grad: events.append("first layer"))
    for _ in range(3):  # DDP orders its buckets in the first steps
        events.clear()
        model.zero_grad()
        ddp(**inputs).loss.backward()
    assert events.index("reduce") < events.index("first layer"), (type(stock), events)
    torch.testing.assert_close([p.grad for p in model.parameters()], expected)
    assert computed_tokens(model) < 3 * inputs["input_ids"].numel() and not fasttx.explain(model).fallbacks


def check_fsdp(stock, inputs, expected, accelerate_first):
    model, mesh = copy.deepcopy(stock), init_device_mesh("cpu", (2,))
    if accelerate_first:
        fasttx.accelerate(model, **OPTIONS)
    for module in (*layers_of(model), model):
        fully_shard(module, mesh=mesh)
    if not accelerate_first:
        fasttx.accelerate(model, **OPTIONS)
    model(**inputs).loss.backward()
    torch.testing.assert_close([p.grad.full_tensor() for p in model.parameters()], expected)
    assert 0 < computed_tokens(model) < inputs["input_ids"].numel()


def main():
    quick_interpreter.install(pytest.MonkeyPatch())
    dist.init_process_group("gloo")
    for name, dispatch.triton_on_cpu in (("BertForMaskedLM", False), ("GPT2LMHeadModel", dispatch.triton_on_cpu)):  # noqa: B020
        torch.manual_seed(0)
        stock = tiny(name).train()
        batches = [(x := batch(lengths=lengths)) | {"labels": token_labels(x)} for lengths in ((20, 7, 13), (5, 16))]
        averaged = copy.deepcopy(stock)
        (sum(averaged(**inputs).loss for inputs in batches) / 2).backward()
        problem = (stock, batches[dist.get_rank()], [p.grad for p in averaged.parameters()])
        check_ddp(*problem)
        check_fsdp(*problem, accelerate_first=True)
        check_fsdp(*problem, accelerate_first=False)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
