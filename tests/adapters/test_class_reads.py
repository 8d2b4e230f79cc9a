"""`accelerate` rewrites a user-defined module only where no code of the model can tell."""

import functools
import pickle
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fasttx
from fasttx import pickling

pytestmark = pytest.mark.filterwarnings("ignore:fasttx fused nothing")

PROGRAM = """
log = []
{definitions}

class Block(nn.Module):
    count = 0
{members}

    def forward(self, x):
        {statement}
        return F.layer_norm(x, x.shape[-1:])

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()
        {setup}

    def forward(self, x):
        {parent_statement}
        return self.block(x)
"""


def load_program(statement="pass", members="", definitions="", setup="pass", parent_statement="pass"):
    members = textwrap.indent(members, "    ")
    namespace = {"__name__": "user_program", "functools": functools, "torch": torch, "nn": nn, "F": F}
    exec(PROGRAM.format(**locals()), namespace)
    return namespace


def run_program(parts, device, accelerate):
    """Return the model, and all that two calls of it computed, logged or wrote to the class."""
    program = load_program(**parts)
    model = fasttx.accelerate(program["Model"]()) if accelerate else program["Model"]()
    x = torch.arange(16.0, device=device).view(2, 8)
    outputs = [model(x) for _ in range(2)]
    return model, outputs, (program["log"], getattr(program["Block"], "count", None))


INCREMENT = "def increment(module):\n    type(module).count += 1"
DEPENDENT = {
    "assignment": {"statement": "type(self).count = 5"},
    "augmented assignment": {"statement": "self.__class__.count += 1"},
    "setattr": {"statement": "setattr(type(self), 'count', 5)"},
    "deletion": {"statement": "if 'count' in vars(Block): del type(self).count"},
    "local alias": {"statement": "cls = type(self); cls.count += 1"},
    "alias of self": {"statement": "module = self; type(module).count += 1"},
    "getattr": {"statement": "getattr(self, '__class__').count += 1"},
    "eval": {"statement": "log.append(eval('type(self) is Block'))"},
    "nested function": {"statement": "log.append((lambda: type(self) is Block)())"},
    "identity": {"statement": "log.append(type(self) is Block)"},
    "membership": {"statement": "log.append(self.__class__ in (nn.Linear, Block))"},
    "dictionary key": {"statement": "log.append({Block: 1}.get(type(self)))"},
    "isinstance": {"statement": "log.append(isinstance(Block(), type(self)))"},
    "class dictionary": {"statement": "log.append('count' in type(self).__dict__)"},
    "mro": {"statement": "log.append(len(type(self).mro()))"},
    "subclasses": {"statement": "log.append(len(Block.__subclasses__()))"},
    "override test": {"statement": "log.append(type(self).forward is Block.forward)"},
    "method's code": {"statement": "log.append(self.forward.__code__.co_argcount)"},
    "class method": {"members": "@classmethod\ndef step(cls):\n    cls.count += 1", "statement": "self.step()"},
    "class method called by the parent": {
        "members": "@classmethod\ndef step(klass):\n    klass.count += 1",
        "parent_statement": "self.block.step()",
    },
    "property": {"members": "@property\ndef step(self):\n    type(self).count += 1", "statement": "self.step"},
    "cached property": {
        "members": "@functools.cached_property\ndef is_exact(self):\n    return type(self) is Block",
        "statement": "log.append(self.is_exact)",
    },
    "special method": {"members": "def __call__(self, x):\n    type(self).count += 1\n    return self.forward(x)"},
    "constructor": {
        "members": "def __init__(self):\n    super().__init__()\n    type(self).count += 1",
        "statement": "type(self)()",
    },
    "descriptor": {
        "definitions": "class Counter:\n    def __get__(self, instance, owner):\n        owner.count += 1",
        "members": "step = Counter()",
        "statement": "self.step",
    },
    "helper": {"definitions": INCREMENT, "statement": "increment(self)"},
    "decorator": {
        "definitions": f"{INCREMENT}\ndef counted(fn):\n    return lambda module: increment(module) or fn(module)",
        "members": "@counted\ndef step(self):\n    pass",
        "statement": "self.step()",
    },
    "method of a global object": {
        "definitions": "class Tracker:\n    def add(self, m):\n        type(m).count += 1\ntracker = Tracker()",
        "statement": "tracker.add(self)",
    },
    "function in an attribute": {
        "definitions": INCREMENT,
        "setup": "self.block.callback = functools.partial(increment)",
        "statement": "self.callback(self)",
    },
    "hook": {"definitions": INCREMENT, "setup": "self.block.register_forward_pre_hook(lambda m, _: increment(m))"},
    "parent's comparison": {"parent_statement": "log.extend(type(m) == Block for m in self.children())"},
    "parent's write": {"parent_statement": "type(self.block).count += 1"},
    "parent's map": {"parent_statement": "log.append(Block in map(type, self.children()))"},
}
INDEPENDENT = {
    "class name": {"statement": "log.append((type(self).__name__, self.__class__.__qualname__, f'{type(x)}'))"},
    "class attribute": {"statement": "Block.count += 1; log.append(type(self).count)"},
    "__class__ cell": {"statement": "__class__.count += 1"},
    "type of another value": {"statement": "log.append((type(x) is tuple, type(x) in (list, torch.Tensor)))"},
    "type of a constant": {"statement": "log.append((isinstance(x, type(None)), isinstance(x, type)))"},
    "error message": {"statement": "if x is None: raise TypeError('got {}'.format(type(x)))"},
    "container of the same type": {"statement": "y = [1]; log.append(type(y)(y))"},
    "factory": {"members": "@classmethod\ndef create(cls):\n    return cls()", "statement": "self.create()"},
    "super in a class method": {"members": "@classmethod\ndef get_version(cls):\n    return super()._version"},
    "counter in the constructor": {"members": "def __init__(self):\n    super().__init__()\n    type(self).count += 1"},
    "slots": {"members": "__slots__ = ('scale',)"},
    "parent's own class": {"parent_statement": "type(self).count = 1"},
    "parent's test for another class": {"parent_statement": "log.extend(type(m) == nn.Linear for m in self.modules())"},
}


def assert_matches_stock(parts, device):
    _, expected_outputs, expected_state = run_program(parts, device, accelerate=False)
    model, outputs, state = run_program(parts, device, accelerate=True)
    torch.testing.assert_close(outputs, expected_outputs)
    assert state == expected_state
    return fasttx.explain(model)


@pytest.mark.parametrize("name", DEPENDENT)
def test_code_that_depends_on_the_class_runs_stock(device, name):
    explanation = assert_matches_stock(DEPENDENT[name], device)
    (fallback,) = explanation.fallbacks
    assert explanation.fused == [] and "depends on the module's exact class" in fallback


@pytest.mark.parametrize("name", INDEPENDENT)
def test_code_that_cannot_tell_stays_fused(device, name):
    explanation = assert_matches_stock(INDEPENDENT[name], device)
    assert (explanation.fused, explanation.fallbacks) == (["Block: F.layer_norm"], [])


HELPER = "def normalize(x):\n    {}\n    return F.layer_norm(x, [8])\nnormalize.count = 0"


@pytest.mark.parametrize(
    "statement",
    [
        "normalize.count += 1",
        "alias = normalize; alias.count += 1",
        "normalize.count = getattr(normalize, 'count') + 1",
        "vars(normalize)['count'] += 1",
    ],
)
@pytest.mark.parametrize("is_in_helper", [False, True])
def test_a_helper_keeps_its_function_attributes(device, statement, is_in_helper):
    program = load_program(
        definitions=HELPER.format(statement if is_in_helper else "pass"),
        statement=f"{'pass' if is_in_helper else statement}; x = normalize(x)",
    )
    model = fasttx.accelerate(program["Model"]())
    model(torch.randn(2, 8, device=device))
    assert program["normalize"].count == 1 and fasttx.explain(model).fused == ["Block: F.layer_norm"]


def test_a_decorator_counts_calls_on_the_function_in_its_closure(device):
    def count_calls(fn):
        def wrapper(*args):
            fn.count += 1
            return fn(*args)

        return wrapper

    def normalize(self, x):
        return F.layer_norm(x, [8])

    class Block(nn.Module):
        forward = count_calls(normalize)

    normalize.count = 0
    model = fasttx.accelerate(Block())
    model(torch.randn(2, 8, device=device))
    assert normalize.count == 1 and "F.layer_norm stays torch's" in fasttx.explain(model).fallbacks[0]


def test_a_method_keeps_its_function_attributes(device):
    program = load_program(statement="Block.forward.count += 1")
    program["Block"].forward.count = 0
    model = fasttx.accelerate(program["Block"]())
    model(torch.randn(2, 8, device=device))
    assert model.forward.count == 1 and "function attribute count" in fasttx.explain(model).fallbacks[0]


def test_a_rewritten_method_keeps_the_markers_of_decorators():
    program = load_program()
    program["Block"].forward.__override__ = True
    model = fasttx.accelerate(program["Block"]())
    assert model.forward.__override__ and fasttx.explain(model).fused


def test_a_third_party_helper_that_sees_only_tensors_does_not_prevent_fusion():
    exec(compile("def get_backend(x):\n    return {type(x): 0}", "site-packages/a.py", "exec"), package := {})
    for statement, is_fused in (("get_backend(x)", True), ("get_backend(self)", False)):
        program = load_program(statement)
        program["get_backend"] = package["get_backend"]
        assert bool(fasttx.explain(fasttx.accelerate(program["Model"]())).fused) == is_fused


class CountsCalls(nn.Module):
    count = 0

    def forward(self, x):
        type(self).count += 1
        return F.layer_norm(x, [8])


def test_a_pickle_of_an_earlier_release_gets_the_original_class():
    class Saved:
        def __reduce__(self):
            return pickling.rebuild, (pickling.OWN_MODULE, CountsCalls), vars(CountsCalls())

    assert type(pickle.loads(pickle.dumps(Saved()))) is CountsCalls
