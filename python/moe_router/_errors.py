"""The C API's statuses as exceptions."""


class RouterError(RuntimeError):
    """Any failure that moe-router reports."""


class InvalidArgumentError(RouterError, ValueError):
    """A setting, file or tensor breaks the contract."""


class UnsupportedError(RouterError):
    """The request is valid, but this backend or release does not serve it."""


class UnavailableError(RouterError):
    """The plugin, driver or device is absent or cannot run here."""


_BY_STATUS = {1: InvalidArgumentError, 2: UnsupportedError, 3: UnavailableError, 4: MemoryError}


def from_status(status: int, message: bytes) -> Exception:
    return _BY_STATUS.get(status, RouterError)(message.decode(errors="backslashreplace"))
