"""Temporary changes to one object, so that a model is left as it was found."""

from collections.abc import Iterator
from contextlib import contextmanager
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
