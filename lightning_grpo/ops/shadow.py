"""Temporary changes to one object, so that a model is left as it was found."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any


@contextmanager
def shadow(target: object, **attributes: Any) -> Iterator[None]:
    """Sets attributes on this instance alone, and restores them afterwards."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


@contextmanager
def entered(managers: Iterable[AbstractContextManager[Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for manager in managers:
            stack.enter_context(manager)
        yield


def with_forwards(forwards: Mapping[Any, Callable[..., Any]]) -> AbstractContextManager[None]:
    """Each module runs this function in place of its own `forward`."""
    return entered(shadow(module, forward=forward) for module, forward in forwards.items())


@contextmanager
def assigned(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def environment_variables(**values: object) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update({name: str(value) for name, value in values.items()})
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
