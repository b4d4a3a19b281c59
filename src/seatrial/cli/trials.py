"""The commands that start workers."""


def run() -> None:
    raise NotImplementedError


devices = check = bench = run
