"""Trains the same tensors with pserver and with torch.optim, and compares them.

Usage: torch_reference.py BUILD_FOLDER
"""

import contextlib
import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_size_t, c_void_p
from pathlib import Path

import torch
from safetensors.torch import load_file

STEPS = 100
SHAPE = (301, 257)
# A few roundings of float32 at the size of these weights, which stay below 16.
TOLERANCE = 4e-6
RULES = {torch.optim.SGD: 1, torch.optim.Adam: 2, torch.optim.AdamW: 3}
CASES = {
    "sgd": (torch.optim.SGD, {"lr": 0.1}),
    "sgd_decay": (torch.optim.SGD, {"lr": 0.1, "weight_decay": 0.05}),
    "momentum": (torch.optim.SGD, {"lr": 0.01, "momentum": 0.9}),
    "dampening": (torch.optim.SGD, {"lr": 0.01, "momentum": 0.9, "dampening": 0.3}),
    "nesterov": (torch.optim.SGD, {"lr": 0.01, "momentum": 0.9, "nesterov": True}),
    "adam": (torch.optim.Adam, {"lr": 0.01}),
    "adam_decay": (torch.optim.Adam, {"lr": 0.01, "weight_decay": 0.05, "eps": 1e-3}),
    "adamw": (torch.optim.AdamW, {"lr": 0.01, "betas": (0.8, 0.95)}),
}
SETTINGS = ["lr", "weight_decay", "momentum", "dampening", "beta1", "beta2", "eps"]


class Error(ctypes.Structure):
    _fields_ = (("code", c_int), ("text", ctypes.c_char * 512))


class Optimizer(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("rule", c_int),
        ("nesterov", c_bool),
        *((name, c_double) for name in SETTINGS),
    )


VALUES = (("name", c_char_p), ("values", c_void_p), ("count", c_size_t))


class Tensor(ctypes.Structure):
    _fields_ = (*VALUES, ("dtype", c_int))


class Parameter(ctypes.Structure):
    _fields_ = (
        *VALUES,
        ("shape", POINTER(ctypes.c_uint64)),
        ("rank", c_size_t),
        ("optimizer", POINTER(Optimizer)),
        ("dtype", c_int),
    )


def call(function, *arguments):
    error = Error()
    if function(*arguments, ctypes.byref(error)):
        sys.exit(f"{function.__name__}: {error.text.decode()}")


def values_of(name, tensor):
    return name.encode(), tensor.data_ptr(), tensor.numel()


def array_of(items):
    return (type(items[0]) * len(items))(*items), c_size_t(len(items))


def tensors_of(tensors):
    return array_of([Tensor(*values_of(*item)) for item in tensors.items()])


def parameter_of(name, weights, optimizer):
    settings = dict(optimizer.defaults)
    settings["beta1"], settings["beta2"] = settings.get("betas", (0, 0))
    native = Optimizer(
        ctypes.sizeof(Optimizer),
        RULES[type(optimizer)],
        *(settings.get(key, 0) for key in ["nesterov", *SETTINGS]),
    )
    shape = (ctypes.c_uint64 * weights.dim())(*weights.shape)
    return Parameter(
        *values_of(name, weights), shape, len(shape), ctypes.pointer(native)
    )


@contextlib.contextmanager
def serve(build, folder):
    """Yields the trainers' address and the admin port's URL."""
    command = [build / "bin/pserver", "serve", "--port=0", f"--data_dir={folder}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (found := re.search(r"listening on (\S+), admin at (\S+)", log)):
                line = server.stderr.readline()
                if not line:
                    sys.exit(f"the server did not start: {log}")
                log += line
            yield found.groups()
        finally:
            server.terminate()


def train(library, client):
    """Returns torch's weights and the server's."""
    torch.manual_seed(1)
    weights = {name: torch.randn(SHAPE) for name in CASES}
    pulled = {name: torch.empty(SHAPE) for name in CASES}
    optimizers = {
        name: rule([weights[name]], **settings)
        for name, (rule, settings) in CASES.items()
    }
    parameters = [parameter_of(name, weights[name], optimizers[name]) for name in CASES]
    call(library.ps_init, client, *array_of(parameters), None)
    for _ in range(STEPS):
        gradients = {name: torch.randn(SHAPE) for name in CASES}
        call(library.ps_push, client, *tensors_of(gradients), None)
        for name, optimizer in optimizers.items():
            weights[name].grad = gradients[name]
            optimizer.step()
    call(library.ps_pull, client, *tensors_of(pulled))
    return weights, pulled


def save_over_http(admin):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{admin}/save_model", b'{"path": "saved"}') as answer:
        return json.load(answer)["path"]


def main():
    build = Path(sys.argv[1]).resolve()
    library = ctypes.CDLL(build / "lib/libpserver.so")
    os.environ.pop("PSERVER_TOKEN", None)
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(build, folder) as (address, admin),
    ):
        client = c_void_p()
        call(library.ps_connect, address.encode(), None, ctypes.byref(client))
        expected, pulled = train(library, client)
        call(library.ps_save_model, client, f"{folder}/own".encode())
        library.ps_close(client)
        for path in (f"{folder}/own/model.safetensors", save_over_http(admin)):
            torch.testing.assert_close(load_file(path), pulled, rtol=0, atol=0)
    print(f"Largest differences from torch {torch.__version__} after {STEPS} steps:")
    for name in CASES:
        print(f"  {name:12}{(pulled[name] - expected[name]).abs().max():.1e}")
    torch.testing.assert_close(pulled, expected, rtol=0, atol=TOLERANCE)
    print("Both saves load with safetensors, bit for bit.")


if __name__ == "__main__":
    main()
