"""The library and its functions. If it cannot be had, `api` is None and `missing` says why."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import torch

from torchplan.errors import Error
from torchplan.native import system
from torchplan.native.cudnn.constants import Status

_FILE = "libcudnn.so.9"
_OLDEST = 9_08_00  # the first with device profiles

_C_TYPES = {
    "p": ctypes.c_void_p,
    "i": ctypes.c_int,
    "l": ctypes.c_int64,
    "z": ctypes.c_size_t,
    "f": ctypes.c_float,
}

# A letter for each argument. All of these return a status.
SIGNATURES = {
    "cudnnCreate": "p",
    "cudnnSetStream": "pp",
    "cudnnBackendCreateDescriptor": "ip",
    "cudnnBackendDestroyDescriptor": "p",
    "cudnnBackendSetAttribute": "piilp",
    "cudnnBackendGetAttribute": "piilpp",
    "cudnnBackendFinalize": "p",
    "cudnnBackendExecute": "ppp",
    "cudnnCreateTensorDescriptor": "p",
    "cudnnDestroyTensorDescriptor": "p",
    "cudnnSetTensorNdDescriptor": "piipp",
    "cudnnGetTensorNdDescriptor": "pipppp",
    "cudnnCreateDropoutDescriptor": "p",
    "cudnnDestroyDropoutDescriptor": "p",
    "cudnnSetDropoutDescriptor": "ppfpzz",
    "cudnnCreateRNNDescriptor": "p",
    "cudnnDestroyRNNDescriptor": "p",
    "cudnnSetRNNDescriptor_v8": "piiiiiiiiiiiipi",
    "cudnnCreateRNNDataDescriptor": "p",
    "cudnnDestroyRNNDataDescriptor": "p",
    "cudnnSetRNNDataDescriptor": "piiiiipp",
    "cudnnBuildRNNDynamic": "ppi",
    "cudnnGetRNNTempSpaceSizes": "ppippp",
    "cudnnGetRNNWeightSpaceSize": "ppp",
    "cudnnGetRNNWeightParams": "ppizpipppp",
    "cudnnRNNForward": "ppipppppppppppzpzpzp",
    "cudnnRNNBackwardData_v8": "ppppppppppppppppzpzpzp",
    "cudnnRNNBackwardWeights_v8": "ppipppppppzpzpzp",
}


class CudnnError(Error):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_short_of_memory(self) -> bool:
        return self.status in tuple(Status)


def _raise_on_failure(status: int, function: Any, arguments: Any) -> int:
    if status:
        detail = ctypes.create_string_buffer(512)
        api.cudnnGetLastErrorString(detail, ctypes.c_size_t(len(detail)))
        name = api.cudnnGetErrorString(status).decode().removeprefix("CUDNN_STATUS_")
        failed_check = " ".join(detail.value.decode(errors="replace").split())[:160]
        words = name.lower().replace("_", " ")
        raise CudnnError(f"{words} ({failed_check})" if failed_check else words, status)
    return status


def load() -> tuple[Any, str]:
    """Never a second copy: it may be another release, and would load every kernel again."""
    if not torch.backends.cudnn.is_available():
        return None, "this torch is built without cuDNN"
    try:
        found = system.loaded_library(_FILE)
        found.cudnnGetVersion.restype = ctypes.c_size_t
        found.cudnnGetErrorString.restype = ctypes.c_char_p
        if found.cudnnGetVersion() < _OLDEST:
            return None, f"needs cuDNN {_dotted(_OLDEST)}, got {_dotted(found.cudnnGetVersion())}"
        for name, letters in SIGNATURES.items():
            function = getattr(found, name)
            function.argtypes = [_C_TYPES[letter] for letter in letters]
            function.errcheck = _raise_on_failure
    except (OSError, AttributeError):
        return None, f"this torch has not loaded {_FILE}"
    return found, ""


def _dotted(number: int) -> str:
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def version_number() -> int:
    return api.cudnnGetVersion()


def version() -> str:
    return _dotted(version_number())


class Owned:
    """One of cuDNN's objects, destroyed with this. ctypes takes it for a pointer."""

    def __init__(self, create: Callable[[Any], Any], destroy: Callable[[int], Any]) -> None:
        pointer = ctypes.c_void_p()
        create(ctypes.byref(pointer))
        self._as_parameter_ = pointer
        self.address = pointer.value or 0
        # By the time that the interpreter exits, CUDA may be gone.
        weakref.finalize(self, destroy, self.address).atexit = False


api, missing = load()
