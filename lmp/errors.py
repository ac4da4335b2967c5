"""The errors that users are expected to meet. Each message names the cause and the remedy."""


class LmpError(Exception):
    """An expected error, which the commands print without a traceback."""

    exit_status = 1


class InputError(LmpError):
    """Bad usage, setting or input. Nothing that existed before has been changed."""

    exit_status = 2


class NewerFormat(InputError):
    """Stored by a later release: sound, so never to be treated as damage and replaced."""


class RunError(LmpError):
    """A failure while running, such as a full disk or a loss that is not finite."""


class LostContact(RunError):
    """Another process of the job has gone. Whoever started it knows why."""


class Interrupted(LmpError):
    """A signal stopped the run after it had saved its state."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal
