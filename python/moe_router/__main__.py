"""The moe-router command, with the plugin folders that other packages add."""

import os
import signal
import sys
from pathlib import Path

from moe_router import _config, _native
from moe_router._errors import RouterError


def main() -> None:
    try:
        folders = [*_config.plugin_folders(), os.environ.get(_config.PLUGIN_PATH, "")]
    except RouterError as error:
        sys.exit(f"moe-router: {error}")
    if any(folders):
        os.environ[_config.PLUGIN_PATH] = os.pathsep.join(filter(None, folders))
    # Python ignores these, and the command would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    command = Path(_native.__file__).parent / "bin" / "moe-router"
    os.execv(command, ["moe-router", *sys.argv[1:]])


if __name__ == "__main__":
    main()
