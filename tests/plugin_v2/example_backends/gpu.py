"""The reference kernels on an NVIDIA GPU."""

from kvbaton.kernels import Backend, BackendOptions, CudaRuntime, reference_backend


def create(options: BackendOptions) -> Backend:
    runtime = CudaRuntime()
    runtime.can_capture = False  # These kernels read lengths on the host, which a graph cannot.
    return reference_backend(options, runtime)
