"""Which files an ONNX model may take its weights from.

A downloaded model must not be able to read the user's other files, by a path or through a link.
Yet the Hugging Face cache consists of links, in one step or two:

    CACHE/models--a--b/snapshots/COMMIT/model.onnx_data    what the model names, a link to
    CACHE/models--a--b/blobs/ETAG                          the repository's blob, maybe a link to
    CACHE/blobs/HA/HASH                                    a blob that all repositories share
"""

import stat
from pathlib import Path

SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"
"""The file by which huggingface_hub marks CACHE/blobs as its own."""


def own_file(model: Path, location: str) -> Path:
    """The real path of the file at `location`. Raises ValueError unless it is the model's own.

    That is a file in the model's folder. Where the model is itself a link, it may also be in the
    folder that the model really lies in, or be a blob of the same Hugging Face repository.
    """
    relative = Path(location)
    named = model.parent / relative
    path = named.resolve()
    folders = model.parent.resolve(), model.resolve().parent
    stays_inside = not relative.anchor and ".." not in relative.parts
    if not stays_inside or not (any(map(path.is_relative_to, folders)) or _is_blob(named, model)):
        raise ValueError("weights must lie inside the model's folder")
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError("it is not a file")
    return path


def _is_blob(weights: Path, model: Path) -> bool:
    """Whether both link to blobs of one repository, and the weights stay inside the cache."""
    repositories = {x.parent for x in _link_targets(model) if x.parent.name == "blobs"}
    match _link_targets(weights):
        case [*_, blob] if blob.parent in repositories:
            return True
        case [*_, blob, shared] if blob.parent in repositories:
            store = blob.parent.parent.parent / "blobs"
            return shared.parent.parent == store and (store / SHARED_BLOBS_MARKER).is_file()
    return False


def _link_targets(path: Path) -> list[Path]:
    """Each path that a chain of links leads to, in order, with its folder resolved."""
    targets: list[Path] = []
    while path.is_symlink():
        target = path.parent / path.readlink()
        path = target.parent.resolve() / target.name
        if path in targets:
            raise ValueError("its links form a loop")
        targets.append(path)
    return targets
