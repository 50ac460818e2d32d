"""How work reaches a backend's device: copies, streams, events and captured graphs."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from engine.backends.sharing import MemorySharing

# A Wait returns once the work that was queued before its making is done. Any thread may call it.
Wait = Callable[[], None]
# A Graph runs a captured step again, with all of its padding.
Graph = Callable[[], None]
# Each core is given as the CPUs that are its hardware threads.
Cores = tuple[tuple[int, ...], ...]
# It takes a total, a frame's bytes, slots, and whether to copy into the cache: see `frame_kernel`.
FrameKernel = Callable[[Tensor, Tensor, Tensor, bool], None]


@dataclass(frozen=True)
class DeviceMemory:
    total_bytes: int
    free_bytes: int
    held_bytes: int  # This process's tensors and workspaces take this much.


class Runtime:
    """As it stands, this serves a backend whose work is done when its call returns."""

    device = torch.device("cpu")
    is_async = False  # Whether work is queued, and runs behind the host.
    can_capture = False
    can_capture_host_calls = False

    def host_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocates host memory that `copy` can use."""
        return torch.empty(shape, dtype=dtype)

    def weight_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocates memory on the device that lasts, and that every step may read whole."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def copy(self, to: Tensor, source: Tensor) -> None:
        """Queues a copy. The host may touch neither tensor until a later event is reached."""
        to.copy_(source)

    def upload(self, values: ArrayLike, dtype: torch.dtype) -> Tensor:
        """Queues a copy of the host's values into a new tensor on the device."""
        if not self.is_async:
            return torch.from_numpy(np.array(values)).to(self.device, dtype)
        array = np.asarray(values)
        staged = self.host_tensor(array.shape, dtype)
        staged.numpy()[...] = array
        self.copy(copied := torch.empty(array.shape, dtype=dtype, device=self.device), staged)
        return copied

    def download(self, source: Tensor) -> Tensor:
        """Queues a copy into a new host tensor, to be read once a later event is reached."""
        self.copy(host := self.host_tensor(tuple(source.shape), source.dtype), source)
        return host

    def record_event(self) -> Wait:
        """Marks the end of this thread's stream."""
        return lambda: None

    def side_stream(self) -> contextlib.AbstractContextManager[Any]:
        """Within this context, the thread's work goes to a stream that does not wait for steps."""
        return contextlib.nullcontext()

    def memory(self) -> DeviceMemory | None:
        """Returns None if tensors live in the host's memory."""
        return None

    def capture(self, step: Callable[[], None], tokens_per_row: int = 1) -> Graph:
        """Records the kernels that `step` calls. It is called only if `can_capture` is set.

        With several tokens per row, every token samples, and a replay's rows may differ in length
        from each other and from the capture's.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot capture a step")

    def replay(self, graph: Graph, live_tokens: int) -> None:
        """Runs a captured step.

        The tokens from `live_tokens` on are padding, in rows of their own. Nothing reads their
        results, so they may be left out.
        """
        graph()

    def host_call(self, call: Callable[[], object]) -> None:
        """Makes a call in its place among a step's kernels, such as an all-reduce or torch code.

        With `can_capture_host_calls`, a captured step repeats its effect at every replay.
        """
        call()

    def call_between_kernels(self, call: Callable[[], None]) -> None:
        """Asks for a call before each kernel of an eager step, which lets the step yield its CPU.

        A runtime may ignore this. Its steps then yield only between layers.
        """

    def share_cores(self, table_file: str, own: Cores, others: Cores) -> None:
        """Lets steps use the `others` cores while the workers that own them are idle.

        All of a host's workers get the same file, in which to agree on that. No `own` cores end the
        sharing. Any thread may call this, and a runtime may ignore it.
        """

    def borrowed_core_s(self) -> float:
        """Returns how long steps have computed on other workers' cores, summed over the cores."""
        return 0.0

    def memory_sharing(self) -> MemorySharing | None:
        """Returns how the host's other workers can read this device's memory, if they can."""
        return None

    def frame_kernel(self, planes: Sequence[Tensor]) -> FrameKernel | None:
        """Returns one launch that copies some slots of all these planes to or from a frame.

        A plane is a part of the cache, as [slots, int64 words] with any stride between slots. The
        frame holds the planes in turn. The launch adds the frame's `checksum` to its total. Only an
        asynchronous runtime is asked. With None, frames are copied a layer at a time.
        """
        return None

    def checksum(self, out: Tensor, data: Tensor) -> None:
        """Sets the one int64 of `out` to the sum of SplitMix64 of each word and its place.

        `data` is a frame's bytes on the device, a multiple of eight. Only an asynchronous runtime
        is asked, because the host cannot read its frames.
        """
        words = data.view(torch.int64)
        places = torch.arange(1, len(words) + 1, device=words.device)
        x = words + places * (0x9E3779B97F4A7C15 - 2**64)
        x = _xor_shifted(x, 30) * (0xBF58476D1CE4E5B9 - 2**64)
        x = _xor_shifted(x, 27) * (0x94D049BB133111EB - 2**64)
        out.copy_(_xor_shifted(x, 31).sum())


def _xor_shifted(x: Tensor, bits: int) -> Tensor:
    """Returns x ^ (x >> bits) for unsigned words. torch has signed ones, and shifts the sign in."""
    mask = (1 << (64 - bits)) - 1
    return x ^ ((x >> bits) & mask)
