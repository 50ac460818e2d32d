"""Tells whether a folder's weights are still those that a cluster started with."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from engine.errors import ConfigError
from engine.models.hub import module_weight_files, weight_files

_READERS = 8
_READ_BYTES = 1 << 20


class WeightDigests:
    """Hashes every byte, because a fine-tune may change only a few rows of one tensor.

    A file is read once on each host, and again only if it has been written or replaced since.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], str] = {}

    def of(self, folder: Path) -> dict[str, str]:
        """Returns a digest for each file of weights, by its name."""
        paths = [*weight_files(folder), *filter(Path.is_file, module_weight_files(folder))]
        with ThreadPoolExecutor(_READERS) as readers:
            names = (path.relative_to(folder).as_posix() for path in paths)
            return dict(zip(names, readers.map(self._digest, paths), strict=True))

    def require(self, folder: Path, expected: Mapping[str, str]) -> None:
        if changed := sorted({name for name, _ in self.of(folder).items() ^ expected.items()}):
            raise ConfigError(
                f"model: the weights in {folder} are not those that the cluster started with"
                f" ({changed[0]} differs). Put those back, or start the cluster anew"
            )

    def _digest(self, path: Path) -> str:
        try:
            with path.open("rb", buffering=0) as file:
                # Unlike the time of modification, no program can set a file's ctime back.
                stat = os.fstat(file.fileno())
                key = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
                if key not in self._known:
                    digest = xxhash.xxh3_128()
                    while data := file.read(_READ_BYTES):
                        digest.update(data)
                    self._known[key] = digest.hexdigest()
        except OSError as error:
            raise ConfigError(f"model: cannot read {path} ({error.strerror})") from error
        return self._known[key]
