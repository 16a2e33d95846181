"""Replacement of a set of output files: all of them, or none."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

_PREFIX = ".gpfem-"


def check_output_path(path: Path, *suffixes: str) -> None:
    """Refuse a `path` that has none of the `suffixes`, or whose directory is missing."""
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise ValueError(
            f"Cannot write '{path}': name a file that ends in {' or '.join(suffixes)}. "
            "Posterior.save writes one posterior, and gpfem.save_series a .pvd of several."
        )
    if not path.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write '{path}': create the directory '{path.parent}' first."
        )


@contextmanager
def stage_output(path: Path, *suffixes: str) -> Iterator[Path]:
    """Yield a temporary path for `path`. On success, move it and the files beside it into place.

    A symbolic link is written through, and a replaced file keeps its mode. A new companion file
    takes the mode of an existing `path`.
    """
    check_output_path(path, *suffixes)
    with ExitStack() as stack:

        def create_directory(parent: Path) -> Path:
            return Path(stack.enter_context(TemporaryDirectory(prefix=_PREFIX, dir=parent)))

        temporary_path = create_directory(path.parent) / path.name
        yield temporary_path
        moves = []
        for source in sorted(temporary_path.parent.iterdir(), key=lambda p: p == temporary_path):
            target = path.with_name(source.name).resolve()
            if target.exists() and not target.is_file():
                raise FileExistsError(f"Cannot write '{target}': it is not a regular file.")
            if target.parent != path.parent.resolve():  # a rename cannot cross file systems
                source = Path(shutil.move(source, create_directory(target.parent)))
            if target.exists() or path.exists():
                shutil.copymode(target if target.exists() else path, source)
            moves.append((source, target))
        _replace_files(moves)


def _replace_files(moves: list[tuple[Path, Path]]) -> None:
    """Rename each source to its target. The last rename commits; a failure restores the others."""
    *companions, (last_source, last_target) = moves
    backups: dict[Path, Path] = {}
    created = []
    try:
        for source, target in companions:
            if target.exists():
                backups[target] = Path(mkdtemp(prefix=_PREFIX, dir=target.parent), target.name)
                target.rename(backups[target])
            else:
                created.append(target)
            source.replace(target)
        last_source.replace(last_target)
    except BaseException:
        for target in created:
            target.unlink(missing_ok=True)
        # If a restoration fails too, the remaining backups stay on disk.
        for target, backup in backups.items():
            if backup.exists():
                target.unlink(missing_ok=True)
                backup.rename(target)
            backup.parent.rmdir()
        raise
    for backup in backups.values():
        shutil.rmtree(backup.parent)
