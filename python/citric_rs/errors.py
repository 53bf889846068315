"""The exceptions of the package. The compiled engine raises these classes too."""


class CitricError(Exception):
    """The base of every error that this package raises."""


class ModelError(CitricError):
    """A model cannot be found, downloaded, read or run."""


class RequestError(CitricError, ValueError):
    """A prompt, parameter or option is invalid."""


class ContextOverflowError(RequestError):
    """A prompt is longer than the context."""
