"""All that needs torch. This module does not import it; the others here do."""

from collections.abc import Callable

# Once torch is imported, `operators` puts its function here, which the compiler takes as true.
is_compiling: Callable[[], bool] = bool
