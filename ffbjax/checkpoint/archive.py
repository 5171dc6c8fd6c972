"""The file: written whole or not at all, and read only once every checksum has passed."""

import contextlib
import json
import math
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import PyTree

from ffbjax.checkpoint import legacy
from ffbjax.checkpoint.decode import Decoder
from ffbjax.checkpoint.encode import LONGEST_DTYPE, Encoder

VERSION = 3
_HEADER = "ffbjax"  # the archive's entry that holds the JSON
_ZIP_MAGIC = b"PK\x03\x04"


def save(path: str | os.PathLike[str], tree: PyTree) -> None:
    """Write `tree` to exactly `path`. Whenever the process dies, `path` is the old file or the new, whole.

    Leaves may be arrays of any dtype, typed keys, numbers, strings, None and callables. Of a callable, the
    file holds its name and the values in it, and `load` takes its code from `like=`.

    Raises:
        TypeError: Part of the tree could not come back. The message says where it is.
    """
    encoder = Encoder()
    header = {"version": VERSION, "tree": encoder.encode(tree)}
    entries: dict[str, Any] = {_HEADER: np.bytes_(json.dumps(header)), **encoder.arrays}

    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path.name}: there is no folder {path.parent}")
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("xb") as file:
            if path.is_file():
                shutil.copymode(path, draft)
            np.savez(file, **entries)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], *, like: PyTree = None, strict: bool = True) -> Any:
    """Read what `save` wrote. No code from the file is run.

    Args:
        path: The file.
        like: A tree with the saved one's structure, shapes and dtypes, such as `optimizer.init(params)` or
            its `jax.eval_shape`. It supplies the code of functions and of other libraries' containers, and is
            not changed. Arrays are placed on the devices of their counterparts in it.
            `...` stands for any part that can load without `like=`.
        strict: Whether the names of the functions in `like`, and its static fields, must be those that were
            saved. Pass False after changing one on purpose: the file's arrays then go into `like` as it is.

    Raises:
        ValueError: The file is truncated, damaged, foreign or of a newer format, or does not match `like`.
    """
    return Archive(path).read(like=like, strict=strict)


class Archive:
    """A file that has passed its checks, from which any part of the tree can be read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path
        with self._blaming_the_file():
            self._arrays = _arrays(Path(path))
            header = json.loads(self._arrays[_HEADER].item())
            self.version, self._tree = header["version"], header["tree"]
            if self.version > VERSION:
                raise ValueError(f"it has a newer format ({self.version}, not {VERSION}); upgrade ffbjax")

    def read(self, *keys: str, like: PyTree = None, strict: bool = True) -> Any:
        """`load`, of the part of the tree under these keys."""
        with self._blaming_the_file():
            node, where = self._tree, "tree"
            for key in keys:
                if not (isinstance(node, dict) and key in node.get("keys", ())):
                    raise ValueError(f"{where} has no entry {key!r}")
                node, where = node["items"][node["keys"].index(key)], f"{where}[{key!r}]"
            decoder = legacy.DECODERS.get(self.version, Decoder)(self._arrays, strict)
            return decoder.decode(node, ... if like is None else like, where)

    @contextlib.contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"cannot load {self._path}: {error}") from None
        except RecursionError:
            raise ValueError(f"cannot load {self._path}: its tree nests too deep") from None
        except (LookupError, TypeError, AttributeError) as error:  # a header that is not of our format
            raise ValueError(f"cannot load {self._path}: it is damaged ({error!r})") from error


def _arrays(path: Path) -> dict[str, Any]:
    """The archive's arrays by name. They never take more memory than the file's size."""
    foreign = ValueError("it is foreign: ffbjax.save did not write it")
    with path.open("rb") as file:
        begins_as_zip = _ZIP_MAGIC.startswith(file.read(len(_ZIP_MAGIC)))
        try:
            archive = zipfile.ZipFile(file) if zipfile.is_zipfile(file) else None
            fault = archive and _fault(archive, os.fstat(file.fileno()).st_size)
        except Exception as error:  # zipfile raises a different type for each field that is corrupt
            raise ValueError(f"it is damaged ({error})") from None
        if archive is None:
            raise ValueError("it is truncated: its end is missing") if begins_as_zip else foreign
        if fault:
            raise ValueError(f"it is damaged ({fault})")
        if f"{_HEADER}.npy" not in archive.namelist():
            raise foreign
        return {entry.filename.removesuffix(".npy"): _array(archive, entry) for entry in archive.infolist()}


def _fault(archive: zipfile.ZipFile, size: int) -> str | None:
    entries = archive.infolist()
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
        return "or it is foreign: ffbjax.save compresses nothing"
    if sum(max(entry.file_size, entry.compress_size) for entry in entries) > size:
        return "its entries claim more bytes than it has"
    return (broken := archive.testzip()) and f"entry {broken} fails its checksum"


def _array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    npy, limit = np.lib.format, 2 * LONGEST_DTYPE
    with archive.open(entry) as file:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        shape, _, dtype = read_header(file, limit)
        if math.prod(shape) * dtype.itemsize != entry.file_size - file.tell():
            raise ValueError(
                f"it is damaged (entry {entry.filename} does not hold an array of shape {shape})"
            )
        file.seek(0)
        return npy.read_array(file, allow_pickle=False, max_header_size=limit)
