"""Confine this process, and then exec a script.

    python -I -S linux.py PYTHON_PREFIX HOME SCRIPT [ARGS...]

It needs Linux 6.2 or later. Landlock restricts file access, and seccomp filters the
other system calls. Each restriction is irreversible and inherited, and if one fails
then nothing runs. The script can write only in the working directory and in HOME.
The constants have the names that they have in the kernel's headers.
"""

import _socket  # `socket` would add milliseconds to every script.
import ctypes
import errno
import os
import resource
import struct
import sys

assert sys.platform == "linux"

RESOURCE_LIMITS = {
    resource.RLIMIT_DATA: 2**31,
    resource.RLIMIT_FSIZE: 2**28,
    resource.RLIMIT_CORE: 0,
    # If the agent is killed, a busy orphan process still ends.
    resource.RLIMIT_CPU: 60 * (os.cpu_count() or 1),
}
PR_SET_PDEATHSIG = 1
PR_SET_NO_NEW_PRIVS = 38
SIGKILL = 9
LINUX_CAPABILITY_VERSION_3 = 0x20080522

# ---- Landlock: linux/landlock.h ------------------------------------------------------

SYS_landlock_create_ruleset = 444
SYS_landlock_add_rule = 445
SYS_landlock_restrict_self = 446
LANDLOCK_CREATE_RULESET_VERSION = 1
LANDLOCK_RULE_PATH_BENEATH = 1
LANDLOCK_SCOPE_SIGNAL = 1 << 1
MIN_ABI = 3  # the first with LANDLOCK_ACCESS_FS_TRUNCATE
SCOPE_SIGNAL_ABI = 6

LANDLOCK_ACCESS_FS_EXECUTE = 1 << 0
LANDLOCK_ACCESS_FS_WRITE_FILE = 1 << 1
LANDLOCK_ACCESS_FS_READ_FILE = 1 << 2
LANDLOCK_ACCESS_FS_READ_DIR = 1 << 3
LANDLOCK_ACCESS_FS_REMOVE_DIR = 1 << 4
LANDLOCK_ACCESS_FS_REMOVE_FILE = 1 << 5
LANDLOCK_ACCESS_FS_MAKE_DIR = 1 << 7
LANDLOCK_ACCESS_FS_MAKE_REG = 1 << 8
LANDLOCK_ACCESS_FS_REFER = 1 << 13
LANDLOCK_ACCESS_FS_TRUNCATE = 1 << 14

ACCESS_ALL = (1 << 15) - 1
ACCESS_FILE = (  # the rights that a rule for a single file may grant
    LANDLOCK_ACCESS_FS_EXECUTE
    | LANDLOCK_ACCESS_FS_READ_FILE
    | LANDLOCK_ACCESS_FS_WRITE_FILE
)
ACCESS_READ = (
    LANDLOCK_ACCESS_FS_EXECUTE
    | LANDLOCK_ACCESS_FS_READ_FILE
    | LANDLOCK_ACCESS_FS_READ_DIR
)
# This omits creating a symlink, a FIFO or a device, which could mislead the file tools.
ACCESS_READ_WRITE = (
    ACCESS_READ
    | LANDLOCK_ACCESS_FS_WRITE_FILE
    | LANDLOCK_ACCESS_FS_TRUNCATE
    | LANDLOCK_ACCESS_FS_MAKE_REG
    | LANDLOCK_ACCESS_FS_MAKE_DIR
    | LANDLOCK_ACCESS_FS_REMOVE_FILE
    | LANDLOCK_ACCESS_FS_REMOVE_DIR
    | LANDLOCK_ACCESS_FS_REFER
)

# Never a whole prefix: after `python -m venv .` that would include the project's .env.
READABLE_PREFIX_ENTRIES = ("bin", "lib", "lib64", "share/terminfo", "pyvenv.cfg")
READABLE_PATHS = (
    "/usr/share/zoneinfo",
    "/usr/share/fonts",
    "/etc/fonts",
    "/etc/terminfo",
    "/etc/localtime",
    "/etc/ld.so.cache",
    "/etc/mime.types",
    f"/etc/python3.{sys.version_info.minor}",
    "/dev/urandom",
)

# ---- seccomp: linux/seccomp.h and linux/filter.h -------------------------------------
# Each system call has its number on x86_64, and then on aarch64 if it exists there.

MACHINES = ("x86_64", "aarch64")
AUDIT_ARCH = (0xC000003E, 0xC00000B7)
SYS_seccomp = (317, 277)
SYS_socketpair = (53, 199)
SYS_prlimit64 = (302, 261)
SYS_utimensat = (280, 88)
# Newer calls, and x32's, could do what a denied call does under another number.
FIRST_UNKNOWN_SYSCALL = 463

type SyscallTable = dict[str, tuple[int, int | None]]
DENIED_SYSCALLS: SyscallTable = {
    # the network
    "socket": (41, 198),
    "io_uring_setup": (425, 425),
    # leaving the process group, which is killed at the end
    "setsid": (112, 157),
    "setpgid": (109, 154),
    # kernel keyrings, and System V shared memory, message queues and semaphores
    "keyctl": (250, 219),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "shmget": (29, 194),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "msgget": (68, 186),
    "msgctl": (71, 187),
    "msgsnd": (69, 189),
    "msgrcv": (70, 188),
    "semget": (64, 190),
    "semop": (65, 193),
    "semctl": (66, 191),
    "semtimedop": (220, 192),
    # ownership, and the legacy calls that set timestamps, which Landlock cannot limit
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
}
SIGNAL_SYSCALLS: SyscallTable = {  # denied where Landlock is too old to scope them
    "kill": (62, 129),
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "pidfd_send_signal": (424, 424),
}
XATTR_SYSCALLS: SyscallTable = {  # Programs that copy files tolerate ENOTSUP.
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
}
# Landlock cannot limit these to a directory, and shutil.copy needs them to succeed.
CHMOD_SYSCALLS: SyscallTable = {
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
}

# A classic BPF instruction, struct sock_filter: (code, jt, jf, k). A jump skips jt
# instructions if its comparison with k is true, and jf instructions otherwise.
type Instruction = tuple[int, int, int, int]
BPF_LD_W_ABS = 0x20
BPF_ALU_AND_K = 0x54
BPF_JMP_JEQ_K = 0x15
BPF_JMP_JGE_K = 0x35
BPF_RET_K = 0x06

# Offsets in struct seccomp_data. An argument's is that of its low 32 bits.
NR_OFFSET = 0
ARCH_OFFSET = 4
ARGS_OFFSETS = (16, 24, 32)
SOCK_TYPE_MASK = 0xF

SECCOMP_SET_MODE_FILTER = 1
SECCOMP_GET_ACTION_AVAIL = 2
SECCOMP_RET_ERRNO = 0x00050000
SECCOMP_RET_ALLOW = 0x7FFF0000

RETURN_ALLOW = (BPF_RET_K, 0, 0, SECCOMP_RET_ALLOW)
RETURN_SUCCESS = (BPF_RET_K, 0, 0, SECCOMP_RET_ERRNO | 0)  # The call is not executed.
RETURN_EPERM = (BPF_RET_K, 0, 0, SECCOMP_RET_ERRNO | errno.EPERM)
RETURN_ENOTSUP = (BPF_RET_K, 0, 0, SECCOMP_RET_ERRNO | errno.ENOTSUP)
RETURN_ENOSYS = (BPF_RET_K, 0, 0, SECCOMP_RET_ERRNO | errno.ENOSYS)

libc = ctypes.CDLL(None, use_errno=True)


def call_libc(function_name: str, *arguments: int | bytes | None) -> int:
    c_arguments = [
        ctypes.c_long(argument) if isinstance(argument, int) else argument
        for argument in arguments
    ]
    result = int(getattr(libc, function_name)(*c_arguments))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{function_name} failed: {os.strerror(code)}")
    return result


def get_machine_index() -> int:
    """Return which of each pair of numbers applies to this machine."""
    return MACHINES.index(os.uname().machine)


def get_landlock_abi() -> int:
    flags = LANDLOCK_CREATE_RULESET_VERSION
    return call_libc("syscall", SYS_landlock_create_ruleset, None, 0, flags)


def call_seccomp(operation: int, argument: bytes) -> None:
    call_libc("syscall", SYS_seccomp[get_machine_index()], operation, 0, argument)


def is_supported() -> bool:
    """Return whether the kernel has Landlock and seccomp. This restricts nothing."""
    if os.uname().machine not in MACHINES or sys.maxsize < 2**32:
        return False
    try:
        call_seccomp(SECCOMP_GET_ACTION_AVAIL, struct.pack("I", SECCOMP_RET_ERRNO))
        return get_landlock_abi() >= MIN_ABI
    except OSError:
        return False


def restrict_process() -> None:
    call_libc("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call_libc("prctl", PR_SET_PDEATHSIG, SIGKILL)
    # Drop every capability, even as root.
    call_libc("capset", struct.pack("Ii", LINUX_CAPABILITY_VERSION_3, 0), bytes(24))

    for resource_id, limit in RESOURCE_LIMITS.items():
        soft_limit, _ = resource.getrlimit(resource_id)
        if soft_limit != resource.RLIM_INFINITY:
            limit = min(limit, soft_limit)
        resource.setrlimit(resource_id, (limit, limit))


def restrict_file_access(abi: int, python_prefix: str) -> None:
    """Deny every access right, except those that are granted here."""
    access_by_path = dict.fromkeys(READABLE_PATHS, ACCESS_READ)
    for prefix in python_prefix, sys.base_prefix, "/", "/usr", "/usr/local":
        for name in READABLE_PREFIX_ENTRIES:
            access_by_path[os.path.join(prefix, name)] = ACCESS_READ
    for path in ".", os.environ["HOME"], os.devnull:
        access_by_path[path] = ACCESS_READ_WRITE

    scope = LANDLOCK_SCOPE_SIGNAL if abi >= SCOPE_SIGNAL_ABI else 0
    attributes = struct.pack("QQQ", ACCESS_ALL, 0, scope)  # landlock_ruleset_attr
    ruleset_fd = call_libc(
        "syscall", SYS_landlock_create_ruleset, attributes, len(attributes), 0
    )
    for path, access in access_by_path.items():
        if os.path.exists(path):
            add_path_rule(ruleset_fd, path, access)
    call_libc("syscall", SYS_landlock_restrict_self, ruleset_fd, 0)


def add_path_rule(ruleset_fd: int, path: str, access: int) -> None:
    if not os.path.isdir(path):
        access &= ACCESS_FILE
    path_fd = os.open(path, os.O_PATH)
    rule = struct.pack("=Qi", access, path_fd)  # landlock_path_beneath_attr
    rule_type = LANDLOCK_RULE_PATH_BENEATH
    call_libc("syscall", SYS_landlock_add_rule, ruleset_fd, rule_type, rule, 0)


def build_seccomp_filter(abi: int) -> list[Instruction]:
    signal_syscalls = SIGNAL_SYSCALLS if abi < SCOPE_SIGNAL_ABI else {}
    return [
        *build_architecture_rule(),
        *build_table_rules(DENIED_SYSCALLS | signal_syscalls, RETURN_EPERM),
        *build_table_rules(XATTR_SYSCALLS, RETURN_ENOTSUP),
        *build_table_rules(CHMOD_SYSCALLS, RETURN_SUCCESS),
        *build_prlimit_rule(),
        *build_utimensat_rule(),
        *build_socketpair_rule(),
        RETURN_ALLOW,
    ]


def build_architecture_rule() -> list[Instruction]:
    """Deny calls that the tables do not cover, and load the number for later rules."""
    return [
        (BPF_LD_W_ABS, 0, 0, ARCH_OFFSET),
        (BPF_JMP_JEQ_K, 1, 0, AUDIT_ARCH[get_machine_index()]),
        RETURN_EPERM,
        (BPF_LD_W_ABS, 0, 0, NR_OFFSET),
        (BPF_JMP_JGE_K, 0, 1, FIRST_UNKNOWN_SYSCALL),
        RETURN_ENOSYS,
    ]


def build_syscall_rule(
    numbers: tuple[int, int | None], *body: Instruction
) -> list[Instruction]:
    """Run `body`, which must return, for one system call. Skip it for any other."""
    number = numbers[get_machine_index()]
    if number is None:
        return []
    return [(BPF_JMP_JEQ_K, 0, len(body), number), *body]


def build_table_rules(table: SyscallTable, action: Instruction) -> list[Instruction]:
    instructions = []
    for numbers in table.values():
        instructions += build_syscall_rule(numbers, action)
    return instructions


def build_prlimit_rule() -> list[Instruction]:
    """A script may set its own limits (pid 0), and not the agent's."""
    return build_syscall_rule(
        SYS_prlimit64,
        (BPF_LD_W_ABS, 0, 0, ARGS_OFFSETS[0]),
        (BPF_JMP_JEQ_K, 0, 1, 0),
        RETURN_ALLOW,
        RETURN_EPERM,
    )


def build_utimensat_rule() -> list[Instruction]:
    """Setting timestamps does nothing, as chmod does. But a call with a path and no
    times must fail, because Path.touch() creates the file only if it does."""
    return build_syscall_rule(
        SYS_utimensat,
        (BPF_LD_W_ABS, 0, 0, ARGS_OFFSETS[1]),
        (BPF_JMP_JEQ_K, 3, 0, 0),
        (BPF_LD_W_ABS, 0, 0, ARGS_OFFSETS[2]),
        (BPF_JMP_JEQ_K, 0, 1, 0),
        RETURN_EPERM,
        RETURN_SUCCESS,
    )


def build_socketpair_rule() -> list[Instruction]:
    """asyncio needs a stream pair. A datagram pair could send to any Unix socket."""
    return build_syscall_rule(
        SYS_socketpair,
        (BPF_LD_W_ABS, 0, 0, ARGS_OFFSETS[1]),
        (BPF_ALU_AND_K, 0, 0, SOCK_TYPE_MASK),
        (BPF_JMP_JEQ_K, 1, 0, _socket.SOCK_STREAM),
        RETURN_EPERM,
        RETURN_ALLOW,
    )


def restrict_syscalls(abi: int) -> None:
    instructions = build_seccomp_filter(abi)
    code = b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
    buffer = ctypes.create_string_buffer(code)
    sock_fprog = struct.pack("HP", len(instructions), ctypes.addressof(buffer))
    call_seccomp(SECCOMP_SET_MODE_FILTER, sock_fprog)


if __name__ == "__main__":
    python_prefix, home, *arguments = sys.argv[1:]
    os.environ["HOME"] = os.environ["TMPDIR"] = home
    os.environ["PATH"] = f"{os.path.dirname(sys.executable)}:{os.getenv('PATH', '')}"
    try:
        abi = get_landlock_abi()
        restrict_process()
        restrict_file_access(abi, python_prefix)
        restrict_syscalls(abi)
    except (OSError, ValueError) as error:
        sys.exit(f"The sandbox could not be set up, so nothing was run: {error}")
    os.execv(sys.executable, [sys.executable, *arguments])
