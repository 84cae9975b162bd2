"""Packs the working directory for `snapshot=True`, and stores it on the cluster."""

import base64
import gzip
import hashlib
import io
import os
import stat
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ._errors import Invalid
from ._transport import Transport

_BYTES = 128 << 20
_FILES = 50_000
_PART_BYTES = 512 << 10
# How much longer than other calls one with a part may take.
_PART_WAIT = 10
_LEFT_OUT = {".git", "gpulease-runs"}


def _refuse(problem: object) -> Invalid:
    advice = "list what the job does not need in .gitignore, and reach data by its absolute path"
    return Invalid(f"the snapshot cannot be made: {problem}; {advice}")


def _git(directory: Path, *words: str) -> bytes:
    # A hook's variables would name another repository.
    variables = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
    try:
        done = subprocess.run(["git", *words], cwd=directory, env=variables, capture_output=True, check=False)
    except FileNotFoundError:
        raise Invalid("snapshot needs git, to read .gitignore; install it, or use `gpulease submit`") from None
    # For a directory that it cannot read, git only warns.
    if done.returncode or b"could not open directory" in done.stderr:
        raise _refuse(done.stderr.decode(errors="replace").strip())
    return done.stdout


def _not_ignored(directory: Path, scratch: Path) -> Iterator[Path]:
    """With an empty index, git lists all that it would not ignore, whether it is committed or not."""
    words = ["ls-files", "-z", "--others", "--exclude-standard", *(f"--exclude={name}" for name in _LEFT_OUT)]
    repository = next((path for path in [directory, *directory.parents] if (path / ".git").exists()), None)
    if repository and (excluded := repository / ".git/info/exclude").is_file():
        words.append(f"--exclude-from={excluded}")
    listed = _git(directory, f"--git-dir={scratch}", f"--work-tree={repository or directory}", *words)
    for name in filter(None, listed.split(b"\0")):
        path = directory / os.fsdecode(name)
        # That is another repository, such as a submodule.
        yield from _not_ignored(path, scratch) if name.endswith(b"/") else [path]


def _check_size(root: Path, paths: list[Path]) -> None:
    if len({*paths, *(parent for path in paths for parent in path.parents if root in parent.parents)}) > _FILES:
        raise _refuse(f"{root} has over {_FILES} files and directories")
    sizes = {path: path.lstat().st_size for path in paths}
    if not sizes:
        raise Invalid(f"{root} has no file for a snapshot that git would not ignore")
    if (total := sum(sizes.values())) > _BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise _refuse(f"its files have {total / 2**20:.1f}MiB, and the limit is 128MiB; the largest is {largest}")


def pack(root: Path) -> bytes:
    """Equal files give an equal archive, so the cluster keeps one copy."""
    with tempfile.TemporaryDirectory() as scratch:
        _git(root, "init", "--quiet", "--bare", "--template=", scratch)
        paths = sorted(_not_ignored(root, Path(scratch)))
    packed = io.BytesIO()
    try:
        _check_size(root, paths)
        with (
            gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=1, mtime=0) as zipped,
            tarfile.open(fileobj=zipped, mode="w", format=tarfile.GNU_FORMAT) as archive,
        ):
            for path in paths:
                entry, mode = tarfile.TarInfo(str(path.relative_to(root))), path.lstat().st_mode
                if stat.S_ISLNK(mode):
                    entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
                    archive.addfile(entry)
                elif stat.S_ISREG(mode):
                    data = path.read_bytes()
                    entry.size, entry.mode = len(data), 0o755 if mode & stat.S_IXUSR else 0o644
                    archive.addfile(entry, io.BytesIO(data))
    except OSError as error:
        raise _refuse(error) from None
    return packed.getvalue()


def upload(transport: Transport, timeout: float, archive: bytes) -> str:
    """Returns the archive's SHA-256, once a majority of the coordinators has it."""
    sha256 = hashlib.sha256(archive).hexdigest()
    call = {"sha256": sha256, "size": len(archive)}
    while not (answer := transport.call("UploadSnapshot", call, timeout, _PART_WAIT))["is_stored"]:
        offset = answer["received"]
        call |= {"offset": offset, "data": base64.b64encode(archive[offset : offset + _PART_BYTES]).decode()}
    return sha256
