"""What a CUDA graph demands of a step, checked on the CPU."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from engine.backends.triton.runtime import Interpreter


class NotCapturable(Exception):
    pass


def _described(value):
    """All that a graph would freeze."""
    if isinstance(value, torch.Tensor):
        return f"{value.data_ptr():#x} {value.dtype} {tuple(value.shape)} {value.stride()}"
    return value


class _NoHostReads(TorchFunctionMode):
    """On the CPU these never reach the dispatcher. On a GPU each is a copy and a wait."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("tolist", "numpy", "cpu", "__array__"):
            raise NotCapturable(f"a host sync: {function.__name__}")
        return function(*args, **kwargs or {})


class _Operations(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in operation.tags:
            raise NotCapturable(f"a host sync: {operation}")
        if torch.Tag.dynamic_output_shape in operation.tags:
            raise NotCapturable(f"a data-dependent shape: {operation}")
        if operation is torch.ops.aten.lift_fresh.default:
            raise NotCapturable("a tensor from the host's data")
        if not operation.is_view:
            self._launches.append((str(operation), tree_map(_described, (args, kwargs))))
        return operation(*args, **kwargs or {})


class WatchedDevice(Interpreter):
    """Lists the launches of each run of a captured step, in place of running its Triton kernels."""

    def __init__(self, processors=132):
        super().__init__(processors)
        self.runs = []
        self._launches = []

    def run_kernel(self, kernel, grid, *arguments, **options):
        self._launches.append((kernel.__name__, grid, tree_map(_described, (arguments, options))))

    def wide_product(self, *tensors):
        self._launches.append(("wide_product", tree_map(_described, tensors)))

    def capture(self, step, tokens_per_row=1):
        def replay():
            self._launches = []
            with _NoHostReads(), _Operations(self._launches):
                step()
            self.runs.append(self._launches)
            self._launches = []

        return replay
