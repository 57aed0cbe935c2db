"""usage: rpc_server.py LIB ADDRESS. Serves the CPU as two of ggml's RPC devices, until it is killed."""

import ctypes
import sys

ggml = ctypes.CDLL(f"{sys.argv[1]}/libggml.so")
ggml.ggml_backend_dev_by_type.restype = ctypes.c_void_p
cpu = ggml.ggml_backend_dev_by_type(0)
threads, devices = ctypes.c_size_t(1), (ctypes.c_void_p * 2)(cpu, cpu)
ggml.ggml_backend_rpc_start_server(sys.argv[2].encode(), None, threads, ctypes.c_size_t(len(devices)), devices)
