"""Keeps two processes from writing one output."""

import os
import sys

# Windows bars others from locked bytes, so the lock is on one far beyond any file's end.
_FAR = 1 << 40


def try_lock(descriptor: int) -> bool:
    """Locks an open file until it is closed. False if another holds the lock."""
    try:
        if sys.platform == "win32":
            import msvcrt

            place = os.lseek(descriptor, 0, os.SEEK_CUR)
            os.lseek(descriptor, _FAR, os.SEEK_SET)
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            os.lseek(descriptor, place, os.SEEK_SET)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
