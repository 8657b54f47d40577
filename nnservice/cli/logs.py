"""The daemon's log on standard error: one line for each record, whatever text the record holds."""

import json
import logging
from datetime import UTC, datetime

from nnservice.cli import printable


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)} {record.levelname} {printable(record.message)}"

    def formatException(self, info: "logging._SysExcInfoType") -> str:
        """Indented, so that no line of it can pass for a record."""
        return "\n".join(f"  {printable(line)}" for line in super().formatException(info).split("\n"))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields)


FORMATS = {"text": TextFormatter, "json": JsonFormatter}


def start(form: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(FORMATS[form]())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
