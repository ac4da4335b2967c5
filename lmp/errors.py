"""These are the errors that users can meet. Each message names the cause and the remedy."""


class LmpError(Exception):
    """This is the base of all expected errors, which the commands print without a traceback."""

    exit_status = 1


class InputError(LmpError):
    """An argument, setting or input is invalid. Nothing that existed before has been changed."""

    exit_status = 2


class NewerFormat(InputError):
    """A later release wrote this file. It is intact, so it must never be replaced as damaged."""


class MissingPackage(InputError):
    """An optional package is not installed, which is no fault of the file that needs it."""


class RunError(LmpError):
    """Something failed while running, such as a write to a full disk or a non-finite loss."""


class Diverged(RunError):
    """A loss, a gradient or a weight is not finite. For a sweep, that is a result."""


class Retry(RunError):
    """The run failed in a way that these `changes` to its settings may avoid."""

    def __init__(self, message: str, changes: dict[str, object] | None = None) -> None:
        super().__init__(message)
        self.changes = changes or {}


class LostContact(RunError):
    """Another process of the job has exited. Its launcher reports the cause."""


class Interrupted(LmpError):
    """A signal stopped the run after it had saved its state."""

    def __init__(self, message: str, signal: int = 0) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal
