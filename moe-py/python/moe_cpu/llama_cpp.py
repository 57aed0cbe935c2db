"""Runs llama-cpp-python's models on our kernels.

::

    import moe_cpu.llama_cpp
    moe_cpu.llama_cpp.install()
"""

import ctypes
import gc
import importlib
import importlib.metadata
import os
import warnings

__all__ = ["install"]

_FILE = "libmoe_ggml.so"


def install() -> bool:
    """Loads the plug-in into llama-cpp-python, for all models that are opened from now on.

    Returns whether every model will run on it. If it declines, it says why on stderr. A `Llama` that is already open
    stays as stock, and a warning names it.
    """
    host = importlib.import_module("llama_cpp.llama_cpp")
    # Its libllama depends on the libggml that has this function.
    load = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("ggml_backend_load", host._lib))
    # Builds that load their backends at run time do so here, and ours has to come after the CPU's.
    host.llama_backend_init()
    path = _plugin()
    missed = [] if _is_loaded(path) else _open_models()
    if load(os.fsencode(path)) is None:
        return False
    for model in missed:
        message = f"{model} was opened before install(), so it runs as stock; close it and open it again"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return not missed


def _is_loaded(path: str) -> bool:
    try:
        ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _open_models() -> list[str]:
    # Neither llama.cpp nor its binding keeps a list of them.
    kind = importlib.import_module("llama_cpp._internals").LlamaModel
    return [it.path_model for it in gc.get_objects() if type(it) is kind and getattr(it, "model", None)]


def _plugin() -> str:
    if named := os.environ.get("MOE_GGML_PLUGIN"):
        path = os.path.abspath(named)
    else:
        files = importlib.metadata.files("moe-cpu") or []
        path = next((str(file.locate()) for file in files if file.name == _FILE), _FILE)
    if not os.path.isfile(path):
        raise FileNotFoundError(f"the plug-in {path} is missing; install moe-cpu again, or set MOE_GGML_PLUGIN")
    return path
