"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from fi_compat import optional
from fi_compat.errors import InputError

CONFIG = "config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LARGEST_JSON = 2**28


class Folder:
    def __init__(self, config: Path) -> None:
        self.config, self.name = config, str(config.parent)

    def find(self, name: str) -> Path | None:
        path = self.config.parent / name
        return path if os.path.isfile(path) else None  # Not even an overlong name raises.

    def present(self, pattern: str) -> list[str]:
        return sorted(path.name for path in self.config.parent.glob(pattern))


class Hub(Folder):
    """Downloads a file when it is asked for, from the commit that config.json came from."""

    def __init__(self, repository: str, revision: str | None) -> None:
        purpose = f"{repository!r} is no file or folder here, and reading it from the hub"
        optional.require("huggingface_hub", "checkpoints", purpose)
        self.name, self._revision = repository, revision
        config = self.find(CONFIG)
        if config is None:
            raise InputError(
                f"{repository!r} is no file or folder here, and neither the hub nor its local "
                f"cache gave a {CONFIG} for it. Check the name and the connection."
            )
        self.config, self._revision = config, config.parent.name

    def find(self, name: str) -> Path | None:
        import huggingface_hub
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self._revision))
        except EntryNotFoundError:
            return None
        except Exception as error:  # Its errors vary with its HTTP client.
            raise InputError(
                f"{self.name!r} is no file or folder here, and the hub did not give its {name}: "
                f"{' '.join(str(error).split())[:400]}"
            ) from error

    def present(self, pattern: str) -> list[str]:
        return []  # The cache shows only what was asked for before.


def locate(source: object, revision: str | None = None) -> Folder:
    """`source` is a config file, its folder, or a hub id. What exists here comes first."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise InputError(f"source is {source!r:.80}; expected a folder, a {CONFIG} or a hub id.")
    path = Path(os.path.expanduser(source))
    if not os.path.exists(path):
        if isinstance(source, str) and _HUB_ID.fullmatch(source) and path.suffix != ".json":
            return Hub(source, revision)
        raise InputError(f"{path} does not exist; expected a folder, a {CONFIG} or a hub id.")
    if revision is not None:
        raise InputError(f"revision is {revision!r}, but {path} is local. Only hub ids take one.")
    if not path.is_dir():
        return Folder(path)
    if not (path / CONFIG).is_file():
        raise InputError(f"{path} has no {CONFIG}. Give the folder that holds it.")
    return Folder(path / CONFIG)


def read_json(path: Path) -> Mapping[str, object]:
    """Read an object in UTF-8, 16 or 32, with or without a byte order mark."""

    def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
        found: dict[str, object] = {}
        for key, value in pairs:
            if found.setdefault(key, value) is not value and found[key] != value:
                raise InputError(f"{path} gives {key} twice, with different values. Remove one.")
        return found

    try:
        if path.suffix == ".safetensors":
            raise InputError(f"{path} is not a JSON file. Give the folder, or its {CONFIG}.")
        with path.open("rb") as file:
            data = file.read(_LARGEST_JSON + 1)  # A device or a pipe has no size to ask for.
        if len(data) > _LARGEST_JSON:
            raise InputError(
                f"{path} is not a JSON file of at most {_LARGEST_JSON >> 20} MiB. Give the folder, "
                f"or its {CONFIG}."
            )
        # Only free text can be in a legacy encoding, and none of that is used.
        value = json.loads(
            data.decode(json.detect_encoding(data), "replace"), object_pairs_hook=unique
        )
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except InputError:
        raise
    except (ValueError, RecursionError) as error:  # Such as an integer of thousands of digits.
        reason = str(error).partition(";")[0]
        raise InputError(f"{path} is not valid JSON: {reason}.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} holds a {type(value).__name__}; expected a JSON object.")
    return value
