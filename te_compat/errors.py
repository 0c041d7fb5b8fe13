"""te_compat's errors and its warning. All of them survive pickling, so they can leave a worker."""


class TECompatError(Exception):
    """The base of every error that te_compat raises."""


class ArgumentError(TECompatError, ValueError):
    """An argument has the wrong rank, shape or value."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument has the wrong type or dtype."""


class SegmentError(TECompatError, ValueError):
    """A concrete row is bad. Has ``row``, its index in the batch, ``cause`` and ``mend``."""

    def __init__(self, row: int, cause: str, mend: str) -> None:
        super().__init__(row, cause, mend)
        self.row, self.cause, self.mend = row, cause, mend

    def __str__(self) -> str:
        return f"Bad segments in row {self.row}: {self.cause}. {self.mend}"


class UnsupportedError(TECompatError, NotImplementedError):
    """TransformerEngine is missing or broken, or cannot compute this call right on this machine.

    It is raised at trace time, and has ``feature``, ``needs``, ``found`` and ``mend``.
    """

    def __init__(self, feature: str, needs: str, found: str, mend: str) -> None:
        super().__init__(feature, needs, found, mend)
        self.feature, self.needs, self.found, self.mend = feature, needs, found, mend

    def __str__(self) -> str:
        return (
            f"Not supported: {self.feature}.\n"
            f"  needs: {self.needs}\n"
            f"  found: {self.found}\n"
            f"  mend:  {self.mend}"
        )


class FallbackWarning(UserWarning):
    """``implementation=None`` runs a call on ``"xla"``, as the fused kernel cannot serve it."""
