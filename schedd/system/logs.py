"""Log lines on standard error, in the form that suits a terminal or journald."""

import logging
import os
import sys
import syslog

from schedd.system.terminal import printable

_PRIORITIES = {
    logging.CRITICAL: syslog.LOG_CRIT,
    logging.ERROR: syslog.LOG_ERR,
    logging.WARNING: syslog.LOG_WARNING,
    logging.INFO: syslog.LOG_INFO,
}


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class _JournalFormatter(_Formatter):
    """journald makes an entry of each line, adds the time, and takes `<N>` for its priority."""

    def format(self, record: logging.LogRecord) -> str:
        priority = _PRIORITIES.get(record.levelno, syslog.LOG_DEBUG)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def goes_to_journal() -> bool:
    stream = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def log_to_stderr(process: str | None = None) -> None:
    """A child of the daemon gives its name, such as "worker 123"."""
    text = f"{process}: %(message)s" if process else "%(message)s"
    handler = logging.StreamHandler()
    if goes_to_journal():
        handler.setFormatter(_JournalFormatter(text))
        logging.captureWarnings(True)
        sys.excepthook = lambda *error: logging.critical("crashed", exc_info=error)
    else:
        handler.setFormatter(_Formatter(f"%(levelname)s {text}"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("schedd").setLevel(logging.INFO)
