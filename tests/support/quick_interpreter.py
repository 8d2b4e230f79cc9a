"""Cuts the time of Triton's interpreter, which would be most of the suite's, to a third. No result changes."""

import dataclasses
import types

import triton
import triton.language as tl
from triton.runtime import interpreter


def _patch_language_once_a_launch(monkeypatch):
    """The interpreter patches `triton.language` anew for each nested call."""
    patch, execute, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def launch(self, *args, **kwargs):
        patched.clear()
        return execute(self, *args, **kwargs)

    def once(fn):
        key = "triton.language" if fn.__module__.startswith("fasttx") else fn.__module__
        if key in patched:
            return types.SimpleNamespace(restore=lambda: None)
        patched.add(key)
        return patch(fn)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)
    monkeypatch.setattr(interpreter, "_patch_lang", once)


def _skip_unread_overflow_flags(monkeypatch):
    """It repeats all integer arithmetic in 64 bits, for an assertion that it makes only in debug mode."""
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


def _remember_types(monkeypatch):
    """Each operation works out afresh what follows from its result's type. The type's name settles all that."""
    to_numpy, init_block, init_tensor = interpreter._get_np_dtype, tl.block_type.__init__, tl.tensor.__init__
    dtypes, blocks, tensors = {}, {}, {}

    def numpy_dtype(kind):
        if (name := kind.scalar.name) not in dtypes:
            dtypes[name] = to_numpy(kind)
        return dtypes[name]

    def block(self, element_ty, shape):
        if (key := (element_ty.name, *shape)) not in blocks:
            init_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type)

    monkeypatch.setattr(interpreter, "_get_np_dtype", numpy_dtype)
    monkeypatch.setattr(tl.block_type, "__init__", block)
    monkeypatch.setattr(tl.tensor, "__init__", tensor)


def install(monkeypatch):
    if not triton.knobs.runtime.interpret:
        return
    _patch_language_once_a_launch(monkeypatch)
    _skip_unread_overflow_flags(monkeypatch)
    _remember_types(monkeypatch)
