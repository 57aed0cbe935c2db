"""Runs llama-cpp-python's models on our kernels.

::

    import moe_cpu.llama_cpp
    moe_cpu.llama_cpp.install()
"""

import ctypes
import importlib
import importlib.metadata
import os

__all__ = ["install"]

_FILE = "libmoe_ggml.so"


def install() -> bool:
    """Loads the plug-in into llama-cpp-python, for all models that are opened from now on.

    Returns whether it is in use. If it declines, it says why on stderr, and models run as stock.
    """
    host = importlib.import_module("llama_cpp.llama_cpp")
    # Its libllama depends on the libggml that has this function.
    load = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("ggml_backend_load", host._lib))
    # Builds that load their backends at run time do so here, and ours has to come after the CPU's.
    host.llama_backend_init()
    return load(os.fsencode(_plugin())) is not None


def _plugin() -> str:
    if named := os.environ.get("MOE_GGML_PLUGIN"):
        path = os.path.abspath(named)
    else:
        files = importlib.metadata.files("moe-cpu") or []
        path = next((str(file.locate()) for file in files if file.name == _FILE), _FILE)
    if not os.path.isfile(path):
        raise FileNotFoundError(f"the plug-in {path} is missing; install moe-cpu again, or set MOE_GGML_PLUGIN")
    return path
