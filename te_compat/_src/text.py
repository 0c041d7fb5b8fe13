"""Keeping other people's text from acting on a terminal or a log."""


def printable(text: str) -> str:
    """Line ends, escape codes and other invisible characters become backslash escapes."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
