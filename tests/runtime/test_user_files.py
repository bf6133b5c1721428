"""Workers find the file behind a mapped array."""

from pathlib import Path

import numpy as np

from tilert import storage
from tilert.runtime.user_files import file_behind


def test_a_file_that_tilert_mapped_is_found_without_linux_s_list_of_mappings(tmp_path, monkeypatch):
    cells = np.arange(12, dtype=np.int16).reshape(3, 4)
    np.save(path := tmp_path / "x.npy", cells)
    contents, row = path.read_bytes(), storage.read(path)[1]
    monkeypatch.setattr(Path, "read_bytes", lambda _: b"")
    file = file_behind(row, writable=False)
    assert file.path.samefile(path)
    assert contents[file.start : file.nbytes] == cells[1].tobytes()
