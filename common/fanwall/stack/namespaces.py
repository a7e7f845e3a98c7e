"""The system calls for namespaces, which Python has only from 3.12."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

_NEWNS, _NEWUSER, _NEWNET = 0x20000, 0x10000000, 0x40000000
_MS_REC, _MS_SLAVE, _MNT_DETACH = 0x4000, 0x80000, 2
_CAPABILITY_VERSION = 0x20080522
_PR_CAP_AMBIENT, _AMBIENT_RAISE = 47, 2
_NETWORK_CAPABILITIES = (10, 11, 12, 13)  # BIND_SERVICE, BROADCAST, ADMIN and RAW

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))


def create() -> None:
    """Moves to a new network namespace. Without privilege, a new user namespace owns it."""
    with suppress(PermissionError):
        _check(_libc.unshare(_NEWNET))
        return
    uid, gid = os.geteuid(), os.getegid()
    _check(_libc.unshare(_NEWUSER | _NEWNET))
    maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)


def join(network: int, user: int) -> None:
    """Moves to those namespaces. Root stays in its user namespace, so that it can become others."""
    with suppress(PermissionError):
        _check(_libc.setns(network, _NEWNET))
        return
    _check(_libc.setns(user, _NEWUSER))
    _check(_libc.setns(network, _NEWNET))
    _pass_on_capabilities()


def _pass_on_capabilities() -> None:
    """Lets the next program manage the network, though it does not run as root."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    _check(_libc.capget(header, sets))
    sets[2] = sum(1 << capability for capability in _NETWORK_CAPABILITIES)  # inheritable
    _check(_libc.capset(header, sets))
    for capability in _NETWORK_CAPABILITIES:
        words = map(ctypes.c_ulong, (_AMBIENT_RAISE, capability, 0, 0))
        _check(_libc.prctl(_PR_CAP_AMBIENT, *words))


def remount_sys() -> None:
    """Makes /sys show this network namespace's links, to this process and its children alone."""
    _check(_libc.unshare(_NEWNS))
    # In a chroot, / may be no mount point. Either way, changes to /sys must not propagate.
    if _libc.mount(None, b"/", None, ctypes.c_ulong(_MS_SLAVE | _MS_REC), None):
        _check(_libc.mount(None, b"/sys", None, ctypes.c_ulong(_MS_SLAVE | _MS_REC), None))
    flags = os.statvfs("/sys").f_flag & (os.ST_RDONLY | os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    _libc.umount2(b"/sys", _MNT_DETACH)  # refused in a user namespace, where we mount over it
    _check(_libc.mount(b"sysfs", b"/sys", b"sysfs", ctypes.c_ulong(flags), None))


def inhabitants() -> list[int]:
    """The other processes in this network namespace, of those that we may look at."""
    this, pids = Path("/proc/self/ns/net").stat(), []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has exited, or is another user's
            if os.path.samestat(this, (process / "ns/net").stat()):
                pids.append(int(process.name))
    return [pid for pid in pids if pid != os.getpid()]
