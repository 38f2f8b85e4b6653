"""A lock between processes, where the file system has locks."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

# What NFS without its lock daemon, Lustre without `flock` and many FUSE mounts answer.
_NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS)


@contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[bool]:
    """Hold the lock at `path`. Yields False, and holds nothing, on a file system that has no locks.

    Args:
        path: The lock's file.
        timeout: The seconds after which TimeoutError is raised, if another holds it. By default it waits for ever.
    """
    from filelock import FileLock  # only now, so that a command that only reads starts sooner

    with ExitStack() as stack:
        is_held = True
        try:
            stack.enter_context(FileLock(path, timeout=timeout, thread_local=False))
        except NotImplementedError:  # older filelock's word for ENOSYS
            is_held = False
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            is_held = False
        yield is_held
