"""Functions and objects that a user hands over: what to call them, and running them."""

import functools
import operator
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from plsc.errors import UserError

TRACEBACK = "Traceback (most recent call last)"
# In a recipe, it follows the name of what has to be given again.
UNNAMED = " (a Python object)"


def name_of(thing: Any) -> str:
    """`module:name`, for records and messages. An object goes by its class, and a script by its file."""
    if isinstance(thing, str):
        return thing
    if isinstance(thing, functools.partial):
        return name_of(thing.func)
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    module = getattr(named, "__module__", None) or "builtins"
    if module == "__main__":
        module = Path(getattr(sys.modules[module], "__file__", module)).stem
    name = named.__qualname__.rpartition("<locals>.")[2].replace("<lambda>", "lambda")
    return f"{module}:{name}"


def is_found_by_name(thing: Any) -> bool:
    """Whether importing its name gives `thing` back, unlike for a partial, a closure or an instance."""
    if thing is None or isinstance(thing, str):
        return True
    module = sys.modules.get(getattr(thing, "__module__", ""))
    try:
        return hasattr(module, "__file__") and operator.attrgetter(thing.__qualname__)(module) == thing
    except AttributeError:
        return False


def eagerly() -> AbstractContextManager[None]:
    """Users write for the dynamic graph, and the trainer calls them in static mode."""
    if "paddle" not in sys.modules or sys.modules["paddle"].in_dynamic_mode():
        return nullcontext()
    from passes import ir

    return ir.dynamic_mode()


@contextmanager
def running(describe: Callable[[], str]) -> Iterator[None]:
    """An error inside becomes a `UserError` with its traceback as text, which can cross processes."""
    try:
        with _ending_forks(), eagerly():
            yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__, limit=1000)
        own = [each for each in frames if not each.filename.startswith(f"{Path(__file__).parent}/")]
        cause = f"{type(error).__name__}: {error}"
        trace = "".join(traceback.format_list(own))
        raise UserError(f"{describe()} failed: {cause}\n{TRACEBACK}:\n{trace}{cause}") from error


@contextmanager
def _ending_forks() -> Iterator[None]:
    """A child that is forked inside exits instead of returning to a run that is its parent's."""
    parent = os.getpid()
    status = 0
    try:
        yield
    except BaseException as error:
        code = getattr(error, "code", 1) or 0
        status = code if isinstance(code, int) else 1
        raise
    finally:
        if os.getpid() != parent:
            os._exit(status)
