"""What ``import kt_kernel`` finds once ``moe exec`` or `moe_cpu.kt.install` has put this folder on the path."""

import contextlib
import os
import pkgutil
import socket
import sys

# The real package's `kt` command stays within reach. Its kernels are never loaded.
__path__ = pkgutil.extend_path(__path__, __name__)

# `moe exec` warns unless it hears from a plug-in. It stops listening after the first.
if _launcher := os.environ.get("MOE_EXEC_SOCKET"):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as _socket, contextlib.suppress(OSError):
        _socket.sendto(b"", socket.MSG_DONTWAIT, f"\0{_launcher}")

try:
    from moe_cpu.kt import KTMoEWrapper, generate_gpu_experts_masks
except ImportError as error:
    # SGLang would swallow an ImportError, and later say that kt-kernel is not installed.
    raise RuntimeError(f"{sys.executable} cannot import moe_cpu.kt ({error}); install moe-cpu there") from error

__all__ = ["KTMoEWrapper", "generate_gpu_experts_masks"]
