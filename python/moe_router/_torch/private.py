"""The private names of torch that the package uses: the place to look when torch changes."""

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _device, _python_dispatch

# Tensors and streams

increment_version: Callable[..., None] = torch._C._increment_version
# Inductor's allocator, which skips the argument parser and the dispatcher.
empty_strided_cpu: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)
grouped_mm: Any = getattr(torch, "_grouped_mm", None)
private_use_name: Callable[[], str] = torch._C._get_privateuse1_backend_name


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def raw_stream_getter(device_type: str) -> Callable[[int], int]:
    """Gives a device's current cudaStream_t or sycl::queue*, by the device's index."""
    return getattr(torch._C, f"_{device_type}_getCurrentRawStream")  # type: ignore[no-any-return]


# Modules


def has_hooks(module: torch.nn.Module) -> bool:
    """Its own, or forward hooks that are registered for every module."""
    every = torch.nn.modules.module
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or every._global_forward_pre_hooks
        or every._global_forward_hooks
    )


# What a module's __call__ runs if it is set. Copies and pickles leave it out.
MODULE_CALL_OVERRIDE = "_compiled_call_impl"
# The method by which nn.DataParallel copies a module.
REPLICATE = "_replicate_for_data_parallel"
# What torch.compile, checkpoint_wrapper and FSDP put into a module's path.
WRAPPED_MODULES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# FSDP 1 sets it on a weight whose shape it has taken away.
FLATTENED = "_fsdp_flattened"


def module_call(module: torch.nn.Module) -> Callable[..., Any]:
    """Its hooks and its forward."""
    return module._call_impl


# A module's own dicts, in which an entry may be None. Its attributes take microseconds to read.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"


class KeepsTypes(torch.nn.Module):
    """`to(dtype)` and its like move its tensors, and leave their types alone."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        def keeping_the_type(tensor: torch.Tensor) -> torch.Tensor:
            sample = fn(tensor.new_empty(0))
            return fn(tensor) if sample.dtype is tensor.dtype else tensor.to(sample.device)

        return super()._apply(keeping_the_type, recurse)  # type: ignore[no-untyped-call]


# Modes and tracing

without_subclass_functions: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
count_function_modes: Callable[[], int] = torch._C._len_torch_function_stack
pop_function_mode: Callable[[], object] = torch._C._pop_torch_function_stack
push_function_mode: Callable[[object], None] = torch._C._push_on_torch_function_stack
is_function_mode_enabled: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
without_dispatch_modes: Callable[[], Any] = _python_dispatch._disable_current_modes
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing if hasattr(torch.jit, "trace") else bool
FakeTensor = fake_tensor.FakeTensor
DefaultDeviceMode = _device.DeviceContext
without_autocast: Callable[[], Any] = torch._C._DisableAutocast


def compiler_stance() -> Any:
    return torch._dynamo.eval_frame._stance


def set_compiler_stance(stance: Any) -> None:
    torch._dynamo.eval_frame._stance = stance


# Inductor

LOWERING_MODULE = "torch._inductor.lowering"


class Inductor:
    """Making one imports Inductor, which takes seconds."""

    def __init__(self) -> None:
        from torch._inductor import ir, lowering, utils, virtualized

        self.FallbackKernel: Any = ir.FallbackKernel
        self.V = virtualized.V
        self.convert_shape = utils.convert_shape_to_inductor
        self.empty_strided = lowering.empty_strided
        self.fallback_handler: Any = lowering.fallback_handler
        self.full = lowering.full
        self.register_lowering = lowering.register_lowering


# torch.func

is_under_torch_func: Callable[[], bool] = torch._C._are_functorch_transforms_active
without_torch_func: Callable[[], Any] = torch._C._DisableFuncTorch
SingleLevelFunction = _SingleLevelFunction
allowing_single_level_functions: Callable[[], Any] = enable_single_level_autograd_function


# Autograd

DispatchKeySet = torch._C.DispatchKeySet
AFTER_AUTOGRAD = torch._C._after_autograd_keyset
below_autograd: Callable[[], Any] = torch._C._AutoDispatchBelowAutograd
is_forward_grad_enabled: Callable[[], bool] = torch._C._is_fwd_grad_enabled
set_forward_grad_enabled: Callable[[bool], Any] = forward_ad._set_fwd_grad_enabled
# -1 outside forward-mode differentiation.
dual_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level")
# -1 outside a backward pass.
current_graph_task_id: Callable[[], int] = torch._C._current_graph_task_id
next_sequence_nr: Callable[[], int] = torch._C._autograd._get_sequence_nr
# None before torch 2.8.
top_saved_tensors_hooks: Any = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
pop_saved_tensors_hooks: Callable[[], None] = torch._C._autograd._pop_saved_tensors_default_hooks
push_saved_tensors_hooks: Callable[..., None] = torch._C._autograd._push_saved_tensors_default_hooks


def current_node_number() -> int:
    """The sequence number of the node whose backward is running, or -1."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else node._sequence_nr()


# Activation checkpoints

CHECKPOINT_MODULE = "torch.utils.checkpoint"
# The engine looks these up on the ctx of a reentrant checkpoint.
BACKWARD_METHODS = ("apply", "apply_boxed")
# What any other checkpoint's frame runs again.
RECOMPUTE = "recompute_fn"


def is_recomputation_hook(pack: Any) -> bool:
    return bool(pack.__qualname__.startswith("_recomputation_hook"))


def checkpoint_of_hook(pack: Any) -> Any:
    """The checkpoint's frame that a pack hook of CHECKPOINT_MODULE saves into, or None."""
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    return cells["frame"].cell_contents if "frame" in cells else None


def checkpoint_of_caller(caller: FrameType) -> Any:
    """The checkpoint's frame if `caller` is a running `checkpoint`, or None."""
    if caller.f_globals.get("__name__") == CHECKPOINT_MODULE and "gen" in caller.f_locals:
        return caller.f_locals["gen"].gi_frame.f_locals["new_frame"]
    return None
