"""Attribution of log messages and errors to one of many samples."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from epitool.errors import UserError
from epitool.runtime.progress import log


class SampleMessages:
    """Prefixes messages with a sample's name, and drops those that would only repeat another."""

    def __init__(self) -> None:
        self._logged: set[tuple[str | None, str]] = set()

    @contextmanager
    def attribute_to(self, name: str) -> Iterator[None]:
        """Log a warning once per sample, and any other message once for all samples."""

        def prefix_record(record: logging.LogRecord) -> bool:
            message = record.getMessage()
            key = (name if record.levelno >= logging.WARNING else None, message)
            if key in self._logged:
                return False
            self._logged.add(key)
            record.msg = f"Sample {name!r}: {message}"
            record.args = ()
            return True

        log.addFilter(prefix_record)
        try:
            yield
        except UserError as error:
            raise UserError(f"Sample {name!r}: {error}", code=error.code) from None
        finally:
            log.removeFilter(prefix_record)

    def iter_attributed[T](self, name: str, items: Iterable[T]) -> Iterator[T]:
        """Attribute the messages of a lazy iterable, but not those of its consumer."""
        iterator = iter(items)
        while True:
            with self.attribute_to(name):
                item = next(iterator, None)
            if item is None:
                return
            yield item
