"""A fingerprint notices the same changes with the extension's snapshot as without it."""

import collections
import gc
import types
import weakref

import pytest
import torch
from torch import nn

from fasttx.runtime.fingerprint import Fingerprint
from fasttx.runtime.provenance import Bindings
from fasttx_kernels.cpu import library


@pytest.fixture(params=["native", "python"])
def is_native(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(library, "native", None)
    elif library.native is None:
        pytest.skip("the CPU extension is not built")
    return request.param == "native"


class Watched:
    """A model, with one of each kind of thing that a fingerprint watches."""

    def __init__(self):
        self.layer, self.hooked = nn.Linear(4, 4), nn.Linear(4, 1)
        self.layer.sizes, self.layer.offsets, self.layer.spare = [1, 2], [3], []
        self.hooks = [self.hooked.register_forward_hook(lambda *_, i=i: None) for i in range(2)]
        self.model = nn.Sequential(*(nn.ReLU() for _ in range(20)), self.layer, self.hooked)
        self.model.label = "model"
        self.config = {"window": 3, "causal": False}
        self.ordered = collections.OrderedDict(a=1, b=2)
        self.module = types.ModuleType("module")
        self.module.before, self.module.name, self.module.after = 0, len, len
        self.cls = type("Class", (type("Base", (), {"inherited": len}),), {})
        self.function = lambda: 0

    def fingerprint(self):
        owners = [self.module, self.module, self.cls, self.cls, self.function]
        names = ["name", "absent", "inherited", "absent", "__code__"]
        code = Bindings(owners, names, [getattr(owner, name, None) for owner, name in zip(owners, names, strict=True)])
        return Fingerprint(self.model, None, [self.config, self.ordered], [code])


def set_data(x, change):
    x.data = change(x.data)


def rename_last_key(table, name):
    """The values and their order stay the same."""
    table[name] = table.pop(next(reversed(table)))


class Overriding(types.ModuleType):
    name = property(lambda _: abs)


CHANGES = {
    "attribute": lambda w: setattr(w.layer, "in_features", 5),
    "new attribute": lambda w: setattr(w.layer, "forward", abs),
    "last attribute deleted": lambda w: delattr(w.layer, "spare"),
    "renamed attribute": lambda w: rename_last_key(vars(w.layer), "other"),
    "renamed attribute of the root": lambda w: rename_last_key(vars(w.model), "other"),
    "renamed attribute of a hooked module": lambda w: rename_last_key(vars(w.hooked), "other"),
    "renamed child": lambda w: rename_last_key(w.model._modules, "other"),
    "renamed parameter": lambda w: rename_last_key(w.layer._parameters, "other"),
    "renamed setting": lambda w: rename_last_key(w.config, "other"),
    "renamed key of an OrderedDict": lambda w: rename_last_key(w.ordered, "other"),
    "item moved to the next list": lambda w: w.layer.offsets.insert(0, w.layer.sizes.pop()),
    "list item": lambda w: w.layer.sizes.reverse(),
    "shorter list": lambda w: w.layer.sizes.pop(),
    "empty list filled": lambda w: w.layer.spare.append(1),
    "first setting": lambda w: w.config.update(window=4),
    "order": lambda w: w.ordered.move_to_end("a"),
    "child": lambda w: w.model.__setitem__(0, nn.ReLU()),
    "child at a freed address": lambda w: (w.model.__setitem__(0, None), w.model.__setitem__(0, nn.ReLU())),
    "class": lambda w: setattr(w.layer, "__class__", nn.Bilinear),
    "hook": lambda w: w.layer.register_forward_pre_hook(print),
    "hook removed": lambda w: w.hooks[1].remove(),
    "parameter": lambda w: setattr(w.layer, "bias", nn.Parameter(w.layer.bias.data)),
    "address": lambda w: set_data(w.layer.weight, torch.clone),
    "strides": lambda w: set_data(w.layer.weight, torch.t),
    "stride of a single row": lambda w: set_data(w.hooked.weight, lambda x: x.as_strided((1, 4), (9, 1))),
    "shape": lambda w: set_data(w.layer.weight, lambda x: x[:2]),
    "rank": lambda w: set_data(w.layer.bias, lambda x: x[:, None]),
    "dtype": lambda w: set_data(w.layer.bias, lambda x: x.view(torch.complex32)),
    "requires_grad": lambda w: w.hooked.bias.requires_grad_(False),
    "freed storage": lambda w: w.layer.weight.untyped_storage().resize_(0),
    "swapped": lambda w: torch.utils.swap_tensors(w.layer.bias, nn.Parameter(torch.ones(4))),
    "global": lambda w: setattr(w.module, "name", abs),
    "global deleted": lambda w: delattr(w.module, "name"),
    "new global": lambda w: setattr(w.module, "absent", abs),
    "module's class": lambda w: setattr(w.module, "__class__", Overriding),
    "base's method": lambda w: setattr(w.cls.__base__, "inherited", abs),
    "method deleted": lambda w: delattr(w.cls.__base__, "inherited"),
    "new method": lambda w: setattr(w.cls, "absent", abs),
    "code": lambda w: setattr(w.function, "__code__", (lambda: 1).__code__),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(is_native, change):
    watched = Watched()
    fingerprint = watched.fingerprint()
    assert fingerprint.matches(watched.model)
    CHANGES[change](watched)
    assert not fingerprint.matches(watched.model)


def test_the_snapshot_alone_answers_for_an_unchanged_model(is_native, monkeypatch):
    watched, slow_checks = Watched(), []
    fingerprint = watched.fingerprint()
    monkeypatch.setattr(fingerprint, "_lists_match", lambda: slow_checks.append(1) or True)
    watched.layer.weight.data.add_(1)
    del watched.module.before
    vars(watched.module).update({f"name_{i}": i for i in range(99)})  # which moves the entries
    assert fingerprint.matches(watched.model)
    assert len(slow_checks) == (not is_native)


def test_tensors_that_dlpack_cannot_describe_are_still_watched(is_native):
    watched = Watched()
    watched.layer.to("meta")
    fingerprint = watched.fingerprint()
    assert fingerprint.matches(watched.model)
    set_data(watched.layer.weight, torch.t)
    assert not fingerprint.matches(watched.model)


def test_a_cycle_through_a_fingerprint_is_collected(is_native):
    watched = Watched()
    watched.layer.sizes.append(watched)
    watched.held = watched.fingerprint()
    model = weakref.ref(watched.model)
    del watched
    gc.collect()
    assert model() is None
