"""Reads slices of a checkpoint's tensors, whichever shard they are in."""

import importlib.util
from pathlib import PurePath
from typing import TYPE_CHECKING, Protocol, cast

from fi_compat import optional
from fi_compat.errors import InputError
from fi_compat.models.files import Folder, read_json
from fi_compat.models.section import Section

if TYPE_CHECKING:
    from torch import Tensor

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_MAPPED_AROUND = 2**21
"""Touching one byte of a file can map a whole huge page."""

Index = tuple[int | slice, ...]


class _Slice(Protocol):
    def get_shape(self) -> list[int]: ...
    def get_dtype(self) -> str: ...
    def __getitem__(self, index: Index) -> "Tensor": ...


class _File(Protocol):
    def keys(self) -> list[str]: ...
    def get_slice(self, name: str) -> _Slice: ...
    def get_tensor(self, name: str) -> "Tensor": ...


def has_weights(folder: Folder) -> bool:
    """Are they, or their index, at hand without a download?"""
    return bool(folder.present("*.safetensors") or folder.present(_INDEX))


class Tensors:
    """A shard is opened, or downloaded, only once one of its tensors is wanted.

    Pages that were read stay resident while their file is mapped, and a column slice touches
    every row. So the files are dropped whenever `budget` bytes may have been touched.
    """

    def __init__(self, folder: Folder, headers_only: bool = False) -> None:
        optional.require("safetensors", "checkpoints", "Loading a checkpoint")
        self.origin, self.budget = folder.name, 0
        self._folder, self._touched = folder, 0
        # safetensors imports the framework that it is told of, and NumPy loads sooner.
        self._framework = "np" if headers_only and importlib.util.find_spec("numpy") else "pt"
        self._paths: dict[str, str] = {}
        self._open: dict[str, _File] = {}
        self.shards = self._list()

    def missing(self, name: str) -> InputError:
        return InputError(f"{self.origin} has no tensor {name}. Check that it is complete.")

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._slice(name).get_shape())

    def dtype(self, name: str) -> str:
        """safetensors' name for it, such as BF16 or F8_E4M3."""
        return self._slice(name).get_dtype()

    def read(self, name: str, index: Index = ()) -> "Tensor":
        """The result may be a view of the file: copy it and let it go."""
        if self._touched > self.budget:
            self.close()
        stored = self._slice(name)
        result = stored[index] if index else self._file(self.shards[name]).get_tensor(name)
        extents = (size * step for size, step in zip(result.shape, result.stride(), strict=True))
        self._touched += max(extents, default=1) * result.element_size() + _MAPPED_AROUND
        return result

    def close(self) -> None:
        self._open.clear()
        self._touched = 0

    def _list(self) -> dict[str, str]:
        folder = self._folder
        if folder.find(_SINGLE):
            return dict.fromkeys(self._file(_SINGLE).keys(), _SINGLE)
        if index := folder.find(_INDEX):
            listed = Section(read_json(index), str(index)).section("weight_map")
            for name, shard in listed.values.items():
                if not isinstance(shard, str):
                    raise listed.error(name, "expected a file name")
            return cast(dict[str, str], listed.values)
        shards: dict[str, str] = {}
        for shard in folder.present("*.safetensors"):
            for name in self._file(shard).keys():  # noqa: SIM118 (it cannot be iterated)
                if shards.setdefault(name, shard) != shard:
                    raise InputError(
                        f"{self.origin} has {name} in both {shards[name]} and {shard}, and no "
                        f"{_INDEX} to choose between them. Remove one."
                    )
        if not shards:
            raise InputError(f"{self.origin} has no {_SINGLE} and no {_INDEX}.")
        return shards

    def _slice(self, name: str) -> _Slice:
        from safetensors import SafetensorError

        if name not in self.shards:
            raise self.missing(name)
        shard = self.shards[name]
        try:
            return self._file(shard, name).get_slice(name)
        except SafetensorError as error:
            raise InputError(
                f"{self.origin}: {shard} has no tensor {name}, though {_INDEX} puts it there. "
                "Download both again."
            ) from error

    def _file(self, shard: str, wanted: str = "its tensors") -> _File:
        from safetensors import SafetensorError, safe_open

        if shard not in self._paths:
            inside = not PurePath(shard).is_absolute() and ".." not in PurePath(shard).parts
            path = self._folder.find(shard) if inside else None
            if path is None:
                raise InputError(f"{self.origin} lacks {shard}, which holds {wanted}. Download it.")
            self._paths[shard] = str(path)
        if shard not in self._open:
            try:
                self._open[shard] = cast(_File, safe_open(self._paths[shard], self._framework))
            except (SafetensorError, OSError) as error:
                raise InputError(
                    f"{self._paths[shard]} cannot be read ({error}). It may be cut short, or a "
                    "Git LFS pointer; download it again."
                ) from error
        return self._open[shard]
