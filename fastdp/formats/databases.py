"""Caffe's databases, LMDB and LevelDB: records in the order of their keys."""

import contextlib
import itertools
import multiprocessing.util
import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fastdp import files
from fastdp.errors import InputError
from fastdp.extras import library

Record = tuple[bytes, bytes]

_RECORDS_IN_A_WRITE = 1000
# LMDB aborts the process that meets a page of zeros, so a suspect file is tried in another.
_TRIAL = """
import lmdb, sys
db = lmdb.open(sys.argv[1], subdir=False, readonly=True, lock=False)
sys.exit(sum(1 for _ in db.begin().cursor().iternext(values=False)) != db.stat()["entries"])
"""

# LMDB lets a process open a database only once. By device and inode.
_open: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()


class Database:
    """Reads a database, and changes nothing in it. Any number of processes may do so at once."""

    # The number of records. LevelDB tells it only to a reader that has reached the end.
    count: int | None = None
    _errors: type[Exception]

    def __init__(self, path: Path) -> None:
        self.name = files.shown(path)
        self._at = -1  # the record under the cursor

    def __iter__(self) -> Iterator[Record]:
        for index in itertools.count():
            record = self.fetch(index)
            if self.count is not None and index >= self.count:
                return
            yield record

    def fetch(self, index: int) -> Record:
        """After the last record comes the first again."""
        with self._reading():
            index = index % self.count if self.count else index
            if not 0 <= self._at <= index:
                if not self._first():
                    raise InputError(f"the database {self.name} is empty.")
                self._at = 0
            while self._at < index and self._next():
                self._at += 1
            if self._at == index:
                return self._item()
        reached, self._at = self._at + 1, -1
        if self.count:
            raise self._damaged(f"it ends before record {index}")
        self.count = reached
        return self.fetch(index)

    def _first(self) -> bool:
        raise NotImplementedError

    def _next(self) -> bool:
        raise NotImplementedError

    def _item(self) -> Record:
        raise NotImplementedError

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (self._errors, OSError) as error:
            self._at = -1
            raise self._damaged(error) from None

    def _damaged(self, cause: object) -> InputError:
        return InputError(f"cannot read the database {self.name}: {files.shown(str(cause))}.")


class _LMDB(Database):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        lmdb, file = library("lmdb"), path / "data.mdb" if path.is_dir() else path
        self._errors = lmdb.Error
        with self._reading():
            status = file.stat()
            if (environment := _open.get((status.st_dev, status.st_ino))) is None:
                environment = lmdb.open(str(file), subdir=False, readonly=True, lock=False)
                _open[status.st_dev, status.st_ino] = environment
            self._check_end(environment, file)
            self.count = environment.stat()["entries"]
            self._environment, self._cursor = environment, environment.begin().cursor()

    def _check_end(self, environment: Any, file: Path) -> None:
        """An interrupted copy leaves a short file, or zeros if it took its room first."""
        size = environment.stat()["psize"]
        with open(file, "rb") as opened:
            opened.seek(environment.info()["last_pgno"] * size)
            last_page = opened.read(size)
        if len(last_page) < size:  # the file is mapped, so reading there would kill the process
            raise self._damaged("its data.mdb is cut short")
        trial = [sys.executable, "-c", _TRIAL, os.fspath(file)]
        if not any(last_page) and subprocess.run(trial, capture_output=True).returncode:
            raise self._damaged("its data.mdb ends in zeros. Copy or make it again")

    def _first(self) -> bool:
        return bool(self._cursor.first())

    def _next(self) -> bool:
        return bool(self._cursor.next())  # it passes only the key

    def _item(self) -> Record:
        return self._cursor.item()  # type: ignore[no-any-return]


class _LevelDB(Database):
    """LevelDB locks its folder and writes to it even for a reader. So each reader opens a private
    one, with links to the tables, which never change, and copies of the small files.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        plyvel = library("plyvel")
        self._errors = plyvel.Error
        with self._reading():
            folder = tempfile.mkdtemp(prefix="fastdp-leveldb-")
            opened: list[Any] = []
            # Unlike weakref.finalize, this also runs when a forked rank ends.
            multiprocessing.util.Finalize(self, _remove, (folder, opened), exitpriority=0)
            for file in path.absolute().iterdir():
                if file.suffix in (".ldb", ".sst"):
                    os.symlink(file, Path(folder, file.name))
                elif file.suffix == ".log" or file.name.startswith(("CURRENT", "MANIFEST")):
                    shutil.copyfile(file, Path(folder, file.name))
            opened.append(plyvel.DB(folder, paranoid_checks=True, max_open_files=100))
            self._cursor = opened[0].raw_iterator(verify_checksums=True, fill_cache=False)
            opened.append(self._cursor)

    def _first(self) -> bool:
        self._cursor.seek_to_first()
        return bool(self._cursor.valid())

    def _next(self) -> bool:
        self._cursor.next()
        return bool(self._cursor.valid())

    def _item(self) -> Record:
        return self._cursor.item()  # type: ignore[no-any-return]


def _remove(folder: str, opened: list[Any]) -> None:
    for each in reversed(opened):  # a cursor that outlives its database crashes the process
        each.close()
    shutil.rmtree(folder, ignore_errors=True)


def read(path: Path) -> Database:
    """What is there decides which kind it is, so a converted database needs no other change."""
    if not path.is_dir() or (path / "data.mdb").is_file():
        return _LMDB(path)
    if (path / "CURRENT").is_file():
        return _LevelDB(path)
    raise InputError(
        f"{files.shown(path)} is no LMDB database, which has a data.mdb, and no LevelDB database, "
        "which has a file CURRENT."
    )


def write(path: Path, backend: str, records: Iterable[Record]) -> None:
    """Makes an "lmdb" or a "leveldb". It gets its name only once it is whole."""
    if os.path.lexists(path):
        raise InputError(f"{files.shown(path)} exists already. Remove it, or choose another name.")
    module = library("lmdb" if backend == "lmdb" else "plyvel")
    files.prepare_folder(path.parent, "the database's name")
    remaining = iter(records)
    batches = iter(lambda: list(itertools.islice(remaining, _RECORDS_IN_A_WRITE)), [])
    try:
        with tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent) as scratch:
            folder = os.path.join(scratch, backend)
            (_write_lmdb if backend == "lmdb" else _write_leveldb)(module, folder, batches)
            os.rename(folder, path)
    except (module.Error, OSError) as error:
        raise InputError(f"Cannot write {files.shown(path)}: {files.shown(str(error))}.") from None


def _write_lmdb(lmdb: Any, folder: str, batches: Iterable[list[Record]]) -> None:
    with lmdb.open(folder, sync=False) as database:
        for batch in batches:
            while True:
                try:
                    with database.begin(write=True) as writer:
                        writer.cursor().putmulti(batch)
                    break
                except lmdb.MapFullError:
                    database.set_mapsize(2 * database.info()["map_size"])
        database.sync(True)


def _write_leveldb(plyvel: Any, folder: str, batches: Iterable[list[Record]]) -> None:
    with contextlib.closing(plyvel.DB(folder, create_if_missing=True)) as database:
        for batch in batches:
            with database.write_batch(sync=True) as writer:
                for key, value in batch:
                    writer.put(key, value)
