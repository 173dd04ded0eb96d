"""RDMA reads only memory that is locked into RAM, and a container may usually lock just 8 MiB."""

from __future__ import annotations

import resource
from collections.abc import Iterator
from contextlib import contextmanager

from kvferry_protocol.errors import SetupError
from kvferry_protocol.sizes import format_size


@contextmanager
def locking(size: int) -> Iterator[None]:
    """Let the work inside lock as much as the process may, and if it fails to lock `size` bytes, name the fix."""
    _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
    try:
        yield
    except Exception as error:  # NIXL's errors have no base class of their own
        problem = f"NIXL could not register the host cache of {format_size(size)} ({error})"
        if most == resource.RLIM_INFINITY or most > 2 * size:  # UCX locks buffers of its own too
            raise SetupError(f"{problem}; lower --host-cache-size, or set UCX_TLS=tcp to do without RDMA") from error
        raise SetupError(
            f"{problem}: this process may lock only {format_size(most)} of memory. On Kubernetes, set spec.rdma, or "
            "LimitMEMLOCK=infinity on the node's container runtime; with Docker, pass --ulimit memlock=-1; in a shell, "
            "run `ulimit -l unlimited`. Or set UCX_TLS=tcp to do without RDMA"
        ) from error
