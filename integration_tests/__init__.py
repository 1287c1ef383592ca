from tests import overheads  # noqa: F401 (for the programs that tests start)
