import os
from collections.abc import Callable
from typing import Any, TypeAlias

_Named: TypeAlias = dict[str, Any]

# For each operation, its tensors in order, each an "input", an "output" or "counts".
TENSORS: dict[str, dict[str, str]]

def version() -> str: ...
def pause_other_threads() -> None: ...

class Arrays:
    def add_counts(self, load: object, counts: object, /) -> None: ...

def numpy_arrays() -> Arrays: ...
def torch_arrays(hooks: object, /) -> Arrays: ...

class Config:
    def load(self, path: str | os.PathLike[str], /) -> Config: ...
    def parse(self, yaml: str, origin: str, /) -> Config: ...
    def parse_model(self, json: str, origin: str, /) -> Config: ...
    def add_plugin_dir(self, path: str | os.PathLike[str], /) -> Config: ...
    def describe(self) -> str: ...
    def list_backends(self, probe: bool, /) -> str: ...
    def shapes(
        self, operation: str, options: dict[str, Any], /
    ) -> dict[str, tuple[str, list[str | int]]]: ...
    def check(
        self,
        operation: str,
        inputs: _Named,
        options: dict[str, Any],
        outputs: _Named,
        router: Router | None,
        /,
    ) -> None: ...

class Gate:
    weight: Any
    bias: Any
    requires_grad: bool

class Router:
    def __init__(
        self,
        config: Config,
        find_arrays: Callable[[object, str, bool], Arrays],
        device: Arrays | None,
        /,
    ) -> None: ...
    def describe(self) -> str: ...
    def serves(self) -> dict[str, bool]: ...
    def borrow_threads(self, limit: int, /) -> None: ...
    def call(
        self, operation: str, inputs: _Named, options: dict[str, Any], outputs: _Named, /
    ) -> tuple[Any, ...]: ...
    def try_call(
        self,
        operation: str,
        inputs: _Named,
        options: dict[str, Any],
        outputs: _Named,
        gate: Gate | None,
        /,
    ) -> tuple[Any, ...] | None: ...
    def prepare_gate(self, weight: object, bias: object, copy: Callable[[Any], Any], /) -> Gate: ...
    def refresh_gate(
        self, gate: Gate, weight: object, bias: object, overwrite: Callable[[Any, Any], None], /
    ) -> None: ...
