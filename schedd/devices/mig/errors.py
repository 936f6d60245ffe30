"""The failures that change what happens next. Any other is a plain ScheddError."""

from schedd.errors import ScheddError

APPLY_AS_ROOT = "run `sudo schedd partition apply CONFIG`"


class UnsupportedError(ScheddError):
    """The driver does not offer this call. On Thor, nvidia-smi is tried next."""


class PrivilegeError(ScheddError):
    def __init__(self) -> None:
        super().__init__(
            f"changing MIG needs root: {APPLY_AS_ROOT}, or `sudo schedd partition reset`. "
            "The daemon needs no privilege once the layout is in place"
        )


class RebootNeededError(ScheddError):
    """The new mode is left pending on purpose, for the reboot to activate."""

    def __init__(self) -> None:
        super().__init__(
            "the new MIG mode is pending until the GPU is reset: reboot, then run this again"
        )
