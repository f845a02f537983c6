"""The two oracles: the unmodified originals, and exact float64 versions."""


class InputError(Exception):
    """Something the user named cannot be used. The program prints the message and exits 2."""
