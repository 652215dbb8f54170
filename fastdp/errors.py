"""The errors that fastdp raises. Each is a FastdpError and also the built-in that fits it."""


class FastdpError(Exception):
    """Base of every error that fastdp raises."""


class InputError(FastdpError, ValueError):
    """An argument, model, optimizer or file that fastdp cannot accept."""


class DamagedError(InputError):
    """A file that was cut short or altered, or is of no kind that fastdp reads."""


class TrainingError(FastdpError, RuntimeError):
    """Training cannot go on: the ranks disagree, one failed, or calls came in the wrong order."""


class UnavailableError(TrainingError):
    """A transport cannot start here. Every rank gets this together, so all can fall back."""


class DeadlineError(FastdpError, TimeoutError):
    """A wait for other ranks outlasted `timeout`."""
