"""What is imported only on demand: a user's own class or function, and the libraries of extras."""

import importlib.util
import os
import pkgutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from plsc import logs
from plsc.errors import UserError

# Each process has its own lock, because a fork would copy a lock that another thread holds.
_importing: dict[int, threading.RLock] = {}


@contextmanager
def late_imports() -> Iterator[None]:
    """Import modules that load Paddle under this lock. Otherwise a thread can see a half-imported package."""
    with _importing.setdefault(os.getpid(), threading.RLock()), logs.keeping_the_root_logger():
        yield


def import_own(setting: str, path: str, form: str) -> Any:
    # An installed command does not have the working folder on its path, and `my_net:Net` is meant from there.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(
            f"{setting} {path} cannot be imported ({error}); write it as package.module:{form}, "
            "with the package in the working folder or on PYTHONPATH"
        ) from error


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UserError(
                f"this needs {module}, which is not installed: pip install 'plsc-static[{extra}]'"
            )
