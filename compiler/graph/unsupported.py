"""The signal that a captured graph has to run as it is."""


class Unsupported(Exception):
    """No functional graph has this graph's exact effects. The message is the reason that the user reads."""

    @classmethod
    def because(cls, what: str, error: Exception) -> "Unsupported":
        first_line = next(iter(str(error).splitlines()), "")
        return cls(f"{what} ({type(error).__name__}: {first_line})")
