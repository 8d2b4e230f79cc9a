"""What stands where the logits would be under `loss_only=True`."""

from typing import NoReturn, Self

from fasttx import torch_internals


class LogitsError(RuntimeError, AttributeError):
    """Also an AttributeError, so that code which probes outputs with `hasattr` passes over the logits."""


class AbsentLogits:
    """Reading it raises LogitsError. Code that gathers, moves or casts a whole output passes it on."""

    def __init__(self, gathered: object = None) -> None:
        """DataParallel gathers an unknown type as `type(x)(map(gather, zip(*replicas)))`. The map is never consumed."""

    def _return_self(self, *args: object, **kwargs: object) -> Self:
        return self

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise LogitsError(
            "the logits were not computed, because the model was accelerated with loss_only=True and is in "
            "training mode with labels. To read them, call model.eval(), or accelerate without loss_only."
        )

    __getattr__ = __getitem__ = __next__ = __len__ = __array__ = __neg__ = __float__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = __lt__ = __gt__ = _refuse
    __iter__ = to = cpu = cuda = detach = clone = contiguous = float = half = bfloat16 = _return_self

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> NoReturn:
        cls()._refuse()

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return "<no logits: loss_only=True>"


torch_internals.register_empty_pytree_node(AbsentLogits)
