"""One card of one vendor: all that the engine needs to pin and to copy."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from devloader.vendors.backend import Backend

_STREAM_API = ("Stream", "Event", "stream", "current_stream")


class Card:
    """Every call is made on the caller's thread: a helper thread would start on card 0 and leave a context there."""

    def __init__(self, backend: Backend, index: int) -> None:
        import torch

        from devloader.vendors import torch_pinning

        self._backend = backend
        self._index = index
        self._torch = torch
        self._pin_arguments = torch_pinning.pin_arguments(backend.device_type())
        self.vendor = backend.name
        self.device = torch.device(backend.device_type(), index)
        self.can_pin = backend.can_pin()
        runtime = backend.runtime()
        # None where the vendor has no streams; copies then block.
        self.runtime: Any = runtime if all(hasattr(runtime, name) for name in _STREAM_API) else None
        # Stands for the driver, which a plugin may replace. Streams and registered memory do not carry over.
        self.driver: object = getattr(runtime, "current_stream", None)

    def current(self) -> AbstractContextManager[object]:
        """This card is the current one inside."""
        return self._backend.select(self._index)

    def empty_pinned(self, nbytes: int) -> torch.Tensor:
        """Bytes from torch's pinned allocator, which tracks the copies in flight. Call inside `current()`."""
        return self._torch.empty(nbytes, dtype=self._torch.uint8, device="cpu", pin_memory=True)

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        """`Tensor.pin_memory`, as this torch and this vendor need it called. Call inside `current()`."""
        return tensor.pin_memory(*self._pin_arguments)

    def register(self, address: int, nbytes: int) -> bool:
        """Page-lock memory that exists already. False if the vendor cannot, or it failed."""
        return False

    def unregister(self, address: int) -> None:
        """Undo a `register` that succeeded, before the memory is unmapped."""
