"""Puts declared assets in place, from a local folder, the cache that all datasets share, or their address."""

from __future__ import annotations

import contextvars
import functools
import hashlib
import posixpath
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ageval.errors import InputError, Location, Problems
from ageval.files import cache_folder, replacing, sha256_of
from ageval.formats.manifest import Asset
from ageval.models.providers import without_credentials
from ageval.progress import reporter
from ageval.sources.native import Dataset

AT_ONCE = 4


def is_in_place(dataset: Dataset, asset: Asset) -> bool:
    path = dataset.root / asset.path
    dataset.contents.check_inside(path)
    return path.is_file() and dataset.sha256(path) == asset.sha256


def install_assets(dataset: Dataset, assets: Sequence[Asset], asset_dir: Path | None) -> None:
    """Tries them all, and then raises `InputError` for those that failed. A file is there whole, or not at all."""
    if asset_dir is not None and assets and not asset_dir.is_dir():
        raise InputError.of("there is no such folder", fix="correct --asset-dir", at=Location(asset_dir))
    installer = _Installer(dataset, asset_dir)
    problems = Problems()
    for outcome in _in_background([functools.partial(installer.install, asset) for asset in assets]):
        with problems.gathering():
            outcome.result()
    problems.raise_if_any()


class _Installer:
    def __init__(self, dataset: Dataset, asset_dir: Path | None) -> None:
        self._dataset = dataset
        self._asset_dir = asset_dir
        self._sha256 = functools.cache(sha256_of)

    def install(self, asset: Asset) -> None:
        target = self._dataset.root / asset.path
        if target.is_dir():
            raise self._error(asset, "path", "a folder is in its place", "remove the folder, or choose another path")
        if target.exists():
            reporter().warn(f"{asset.path} does not have its declared hash, and is fetched again")
        cached = cache_folder() / "assets" / asset.sha256
        if self._from_folder(asset, target) or _copy_if_right(cached, target, asset.sha256):
            return
        if asset.url.startswith("file:"):
            self._from_file(asset, target)
            return
        with exclusively(cached.with_suffix(".lock"), f"fetching {asset.path}"):
            if not _copy_if_right(cached, target, asset.sha256):
                self._download(asset, cached, target)

    def _from_folder(self, asset: Asset, target: Path) -> bool:
        names = (asset.sha256, target.name, posixpath.basename(unquote(urlsplit(asset.url).path)))
        likeliest_first = sorted(self._local_files, key=lambda path: path.name not in names)
        found = next((path for path in likeliest_first if self._hashes_to(path, asset.sha256)), None)
        return found is not None and _copy_if_right(found, target, asset.sha256)

    @functools.cached_property
    def _local_files(self) -> list[Path]:
        return sorted(path for path in self._asset_dir.rglob("*") if path.is_file()) if self._asset_dir else []

    def _hashes_to(self, path: Path, sha256: str) -> bool:
        try:
            return self._sha256(path) == sha256
        except PermissionError:
            return False

    def _from_file(self, asset: Asset, target: Path) -> None:
        address = urlsplit(asset.url)
        source = Path(unquote(address.path))
        if address.netloc not in ("", "localhost"):
            raise self._not_fetched(asset, "a file address needs three slashes and an absolute path")
        if not source.is_file():
            raise self._not_fetched(asset, "there is no such file")
        if not _copy_if_right(source, target, asset.sha256):
            raise self._mismatch(asset, sha256_of(source))

    def _download(self, asset: Asset, cached: Path, target: Path) -> None:
        from ageval.sources.download import TransferFault, download

        cached.unlink(missing_ok=True)
        partial = cached.with_suffix(".partial")
        # What was resumed may have begun as another file, so it earns one more try from the start.
        for _ in range(2):
            try:
                resumed = download(asset.url, partial, asset.path)
            except TransferFault as fault:
                raise self._not_fetched(asset, str(fault)) from None
            if _copy_if_right(partial, target, asset.sha256):
                partial.replace(cached)
                return
            actual = sha256_of(partial)
            partial.unlink()
            if not resumed:
                break
        raise self._mismatch(asset, actual)

    def _not_fetched(self, asset: Asset, reason: str) -> InputError:
        searched = f" (nothing in {self._asset_dir} has its hash)" if self._asset_dir else ""
        cause = f"cannot fetch {without_credentials(asset.url)}: {reason}{searched}"
        fix = "check the address and try again, or put a copy in a folder and pass --asset-dir"
        return self._error(asset, "url", cause, fix, "asset_download_failed")

    def _mismatch(self, asset: Asset, actual: str) -> InputError:
        cause = f"the file is not the declared one\n  expected: {asset.sha256}\n  actual:   {actual}"
        fix = "check the address; change `sha256` only if you trust the new content"
        return self._error(asset, "sha256", cause, fix, "asset_digest_mismatch")

    def _error(self, asset: Asset, key: str, cause: str, fix: str, code: str = "invalid_package") -> InputError:
        keys = ("assets", self._dataset.manifest.assets.index(asset), key)
        return InputError(self._dataset.document.problem(keys, f"asset {asset.path}: {cause}", fix=fix, code=code))


class _WrongHash(Exception):
    """Discards a copy before it gets its final name."""


def _copy_if_right(source: Path, target: Path, sha256: str) -> bool:
    """A copy and not a hard link, so that editing a dataset cannot damage the cache."""
    if not source.is_file():
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    try:
        with source.open("rb") as reader, replacing(target, only_writer=True) as writer:
            while block := reader.read(1 << 20):
                digest.update(block)
                writer.write(block)
            if digest.hexdigest() != sha256:
                raise _WrongHash
    except _WrongHash:
        return False
    return True


def _in_background(jobs: Sequence[Callable[[], None]]) -> Iterator[Future[None]]:
    """On daemon threads, since an executor's would make Ctrl-C wait for the transfers."""
    futures: list[Future[None]] = [Future() for _ in jobs]
    waiting = iter(list(zip(jobs, futures, strict=True)))

    def work() -> None:
        for job, future in waiting:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)

    for _ in jobs[:AT_ONCE]:
        threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    try:
        yield from futures
    finally:
        for future in futures:
            future.cancel()


@contextmanager
def exclusively(lock_file: Path, work: str) -> Iterator[None]:
    """Waits for whoever holds the lock. The system frees it when its holder dies."""
    import filelock

    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(lock_file)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        reporter().notice(f"waiting for another command that is {work}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
