"""The source files of one Python package, in a folder, a wheel or an sdist. None is run."""

import ast
import email.message
import email.parser
import functools
import importlib.util
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

from fi_compat.errors import InputError
from fi_compat.probing import files


class Source:
    def __init__(
        self,
        package: str,
        location: Path,
        read: Callable[[str], bytes | None],
        list_files: Callable[[], Iterable[str]],
    ) -> None:
        """A file is named by its path below the package's folder, or is `METADATA`."""
        self.package, self.location = package, location
        self._read, self._list_files = read, list_files
        self._trees: dict[str, ast.Module | None] = {}

    def text(self, file: str) -> str | None:
        try:
            data = self._read(file)
        except files.UNREADABLE as error:
            raise self._damaged(file, error) from error
        if data is None:
            return None
        files.refuse_beyond(self.location, len(data), files.MAX_READ_BYTES, f"in {file}")
        return files.decode(data)

    def tree(self, file: str) -> ast.Module | None:
        if file not in self._trees:
            text = self.text(file)
            try:
                self._trees[file] = None if text is None else ast.parse(text)
            except (SyntaxError, ValueError, RecursionError) as error:
                raise self._damaged(file, error) from error
        return self._trees[file]

    def files_with(self, pattern: str) -> list[str]:
        """Search all the Python, which takes a second."""
        names = sorted(name for name in self._list_files() if name.endswith(".py"))
        return [name for name in names if re.search(pattern, self.text(name) or "")]

    def file_of(self, module: str) -> str | None:
        """Return the file that `import module` runs, if the package has one."""
        package, *parts = module.split(".")
        candidates = "/".join([*parts, "__init__.py"]), "/".join(parts) + ".py"
        found = (file for file in candidates if self._read(file) is not None)
        return next(found, None) if package == self.package else None

    def module_of(self, file: str) -> str:
        path = file.removesuffix(".py").removesuffix("__init__").strip("/")
        return ".".join(filter(None, [self.package, *path.split("/")]))

    def imported_from(self, file: str, statement: ast.ImportFrom) -> str:
        """Return the full name of the module that a statement in `file` imports from."""
        folder = ".".join([self.package, *file.split("/")[:-1]])
        return importlib.util.resolve_name("." * statement.level + (statement.module or ""), folder)

    @functools.cached_property
    def metadata(self) -> email.message.Message:
        """Empty for a checkout."""
        return email.parser.HeaderParser().parsestr(self.text("METADATA") or "")

    def _damaged(self, file: str, error: Exception) -> InputError:
        return InputError(
            f"{self.package}/{file} in {self.location} cannot be read ({error}). "
            "Install or download it again."
        )


def installed(package: str) -> Source | None:
    """The package that `import` would load."""
    found = importlib.util.find_spec(package)
    return _folder(package, Path(found.origin).parent) if found and found.origin else None


def at(package: str, path: Path) -> Source | None:
    """Look in the package's own folder, one around it, a virtual environment or an archive."""
    path = path.absolute()
    try:
        if path.is_dir():
            around = path, path / "python", *sorted(path.glob("lib/python*/site-packages"))
            folders = [path] * (path.name == package) + [each / package for each in around]
            found = (each for each in folders if (each / "__init__.py").is_file())
            return next((_folder(package, each) for each in found), None)
        if not path.is_file():
            raise OSError("it is not a regular file")
        files.refuse_beyond(path, path.stat().st_size, files.MAX_ARCHIVE_BYTES, "as a file")
        return (_wheel if zipfile.is_zipfile(path) else _sdist)(package, path)
    except files.UNREADABLE as error:
        raise files.unreadable(path, error) from error


def _folder(package: str, folder: Path) -> Source:
    pattern = re.compile(_own_metadata(package))
    beside = sorted(folder.parent.glob(f"{package}*.dist-info/METADATA"))
    own = (each for each in beside if pattern.fullmatch(f"{each.parent.name}/{each.name}"))
    metadata = next(own, folder.parent / "PKG-INFO")

    def read(file: str) -> bytes | None:
        # A checkout keeps beside the package what a wheel has in its `data` folder.
        places = [folder / file, *[folder.parent / file[5:]] * file.startswith("data/")]
        found = (each for each in ([metadata] if file == "METADATA" else places) if each.is_file())
        return next((each.read_bytes() for each in found), None)

    def list_files() -> Iterable[str]:
        return (each.relative_to(folder).as_posix() for each in folder.rglob("*.py"))

    return Source(package, folder, read, list_files)


def _wheel(package: str, path: Path) -> Source | None:
    archive = zipfile.ZipFile(path)
    members = _by_file(package, archive.namelist())

    def read(file: str) -> bytes | None:
        if file not in members:
            return None
        with archive.open(members[file]) as member:
            return member.read(files.MAX_READ_BYTES + 1)

    return Source(package, path, read, members.keys) if "__init__.py" in members else None


def _sdist(package: str, path: Path) -> Source | None:
    """A compressed tar file can only be read from its start, so all that may matter is kept."""
    contents, total = {}, 0
    with tarfile.open(path) as archive:
        for entry in archive:
            total += entry.size
            files.refuse_beyond(path, total, files.MAX_UNPACKED_BYTES, "unpacked")
            matters = entry.name.endswith((".py", "_binding.cu", "PKG-INFO"))
            if matters and entry.isfile() and (member := archive.extractfile(entry)):
                contents[entry.name] = member.read(files.MAX_READ_BYTES + 1)
    kept = {file: contents[name] for file, name in _by_file(package, list(contents)).items()}
    return Source(package, path, kept.get, kept.keys) if "__init__.py" in kept else None


def _by_file(package: str, members: list[str]) -> dict[str, str]:
    """Map each path below the package's folder to its name in an archive."""
    entry = f"{package}/__init__.py"
    roots = (name.removesuffix(entry) for name in members if f"/{name}".endswith(f"/{entry}"))
    root = min(roots, key=len, default="")
    found = {}
    for member in members:
        name = member.removeprefix(root)
        if name.startswith(f"{package}/"):
            found[name.removeprefix(f"{package}/")] = member
        elif name.startswith("csrc/"):
            found[f"data/{name}"] = member
        elif name == "PKG-INFO" or re.fullmatch(_own_metadata(package), name):
            found["METADATA"] = member
    return found


def _own_metadata(package: str) -> str:
    return rf"{package}(_python)?-[^/]+\.dist-info/METADATA"
