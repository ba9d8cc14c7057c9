"""Makes torch's PrivateUse1 backend a device named acme, whose memory is the host's.

A process can do that only once, and never undo it.
"""

import ctypes

import torch
from torch.utils import backend_registration, dlpack

_CPU, _EXTENSION = 1, 12  # DLDeviceType
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabel(tensor, device_type):
    capsule = dlpack.to_dlpack(tensor)
    # DLTensor's device follows its data pointer.
    ctypes.c_int32.from_address(_pointer_in(capsule, b"dltensor") + 8).value = device_type
    return torch.from_dlpack(capsule)


def to_device(tensor):
    return _relabel(tensor, _EXTENSION)


def to_host(tensor):
    return _relabel(tensor, _CPU)


backend_registration._setup_privateuseone_for_python_backend("acme")
_library = torch.library.Library("aten", "IMPL")
_library.impl(
    "empty_strided",
    lambda shape, strides, dtype, **_: to_device(torch.empty_strided(shape, strides, dtype=dtype)),
    "PrivateUse1",
)
