"""Distinct names for tensors and outputs that share a name in their file."""


def unused_name(name: str, taken: set[str]) -> str:
    """Returns `name`, numbered if it is in `taken`, and adds the result to `taken`."""
    while name in taken:
        name = f"{name}_{len(taken)}"
    taken.add(name)
    return name
