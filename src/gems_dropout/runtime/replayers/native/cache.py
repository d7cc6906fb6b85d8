"""Where built libraries lie, and which of them may be loaded."""

import hashlib
import os
import stat
import sysconfig
from pathlib import Path

import torch

from gems_dropout.runtime.replayers.native import compiler

ROOT_USER = 0
_SEAL_BYTES = hashlib.sha256().digest_size


def library_path(user: int) -> Path:
    """Each user builds into a folder of their own, so that several can share a cache."""
    pytorch = torch.version.git_version, torch.version.cuda, torch.version.debug
    digest = hashlib.sha256(repr((pytorch, compiler.flags())).encode())
    for source in [*sorted(compiler.SOURCES.glob("*.h")), compiler.SOURCES / "module.cpp"]:
        digest.update(source.read_bytes())
    cache = os.environ.get("GEMS_DROPOUT_CACHE") or Path(torch.hub.get_dir()).with_name("gems_dropout")
    folder = f"torch-{torch.__version__}-{digest.hexdigest()[:16]}-user-{user}"
    name = "gems_dropout_native" + sysconfig.get_config_var("EXT_SUFFIX")
    return Path(os.path.realpath(os.path.expanduser(cache)), folder, name)


def _is_own_group(group: int) -> bool:
    """Many systems give each user a group of the same name, and let it write all that the user makes."""
    import grp  # Windows has neither module.
    import pwd

    try:
        user, found = pwd.getpwuid(os.geteuid()), grp.getgrgid(group)
    except KeyError:
        return False
    return user.pw_uid != ROOT_USER and found.gr_name == user.pw_name and set(found.gr_mem) <= {user.pw_name}


def _others_can_write(path: Path) -> bool:
    status = path.lstat()
    if status.st_uid not in (ROOT_USER, os.geteuid()):
        return True
    if stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX:
        return False  # As in /tmp, they can add files and cannot replace ours.
    is_open_to_group = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    return bool(status.st_mode & stat.S_IWOTH or is_open_to_group)


def exposed_part(path: Path) -> Path | None:
    """The path, or a folder above it, if someone other than this user and root can change that."""
    return next(filter(_others_can_write, [path, *path.parents]), None)


def make_folder(folder: Path) -> None:
    """Whatever the umask, all can read it and nobody else can write."""
    for missing in [each for each in [*reversed(folder.parents), folder] if not each.exists()]:
        missing.mkdir(0o755, exist_ok=True)
        missing.chmod(0o755)


def seal(library: Path) -> None:
    """Append the file's digest, which the loader ignores. Loading a cut-off library would crash the process."""
    content = library.read_bytes()
    library.write_bytes(content + hashlib.sha256(content).digest())
    library.chmod(0o644)


def is_safe_to_load(library: Path) -> bool:
    try:
        content = b"" if exposed_part(library) else library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_SEAL_BYTES]).digest() == content[-_SEAL_BYTES:]
