"""A working folder in memory, and shell commands that run on it in bubblewrap.

The folder is a tmpfs, in the mount namespace of an idle process that ends when its pipe to us closes. So it has a hard
size, it is never on the disk, and it goes however we end. Each command enters that namespace, and starts a sandbox of
its own from there, so nothing outlives a command. Only sandboxes touch what is in the folder.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from claw.config.fields import number
from claw.envs.terminal.archives import pack_files
from claw.errors import ClawError, first_line
from claw.runtime.capture import Captured, capture
from claw.runtime.tether import DETACHED

MB, NOBODY = 2**20, 65534
UPKEEP_S = 60.0  # for claw's own commands, and for a sandbox to start
MAX_COMMAND_BYTES = 100_000  # Linux takes 128 KiB in one argument
FREE_FILES, FILES_PER_MB = 65536, 256  # an empty file takes memory, though none of the folder's size
# The system's programs. /usr/local and /usr/src are left out, since users keep their own files there.
VISIBLE = ["/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/share", "/etc/alternatives"]
VISIBLE += ["/etc/ld.so.cache", "/bin", "/sbin", "/lib", "/lib64"]
VARIABLES = {"PATH": "/usr/bin:/bin", "HOME": "/work", "LANG": "C.UTF-8", "TERM": "dumb"}
ISOLATION = (
    "--unshare-all --unshare-user --disable-userns --die-with-parent --new-session --as-pid-1 --cap-drop ALL "
    f"--uid {NOBODY} --gid {NOBODY} --hostname sandbox --proc /proc --dev /dev"
)
AS_NOBODY = f"setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups"
HELD = "/tmp/folder"  # in the idle process's namespace
# As process 1, this script cannot be stopped from inside, so it keeps the time. Its empty line shows that it started.
# The command's output goes to the descriptor $7: 3 is with its errors, and 6 is apart from them.
SUPERVISOR = r"""
echo
exec 3>&2 5<&0 6>&1 2>/dev/null
[ -z "$(find "$5" ! -type l ! -readable -print -quit -o -type d ! -executable -print -quit)" ] || chmod -R u+rX "$5"
cd "$5"
exec 4< <(ulimit -u "$2" -v "$3" -f "$4" -n 128 -c 0; bash -c "$6" <&5 >&"$7" 2>&3 3>&- 5<&- 6>&-; exit)
read -t "$1" <&4
kill -KILL -1
wait $!
"""
KILLED = 137
APPARMOR_DENIAL = re.compile("setting up uid map: Permission denied|Failed RTM_NEW(ADDR|LINK)")
APPARMOR_REMEDY = (
    "AppArmor does this on Ubuntu 24.04 and later. To let bubblewrap make user namespaces, run:\n"
    "echo 'abi <abi/4.0>, profile bwrap /usr/bin/bwrap flags=(unconfined) { userns, }' |\n"
    "sudo tee /etc/apparmor.d/bwrap && sudo apparmor_parser -r /etc/apparmor.d/bwrap"
)


@dataclass(unsafe_hash=True)
class SandboxLimits:
    seconds: float = number(10.0, above=0)  # for one command
    memory_mb: int = number(512, at_least=16)  # address space of each process
    processes: int = number(32, at_least=4)  # processes and threads at once
    disk_mb: int = number(16, at_least=1)  # of the working folder, and again of /tmp and /dev/shm
    output_bytes: int = number(2000, at_least=1)  # the end of a command's output that the policy sees


class Ran(NamedTuple):
    status: int
    output: str  # standard output and errors, as a terminal would show them


@dataclass
class Folder:
    """It is made when it is first used. Its methods raise a ClawError if the sandbox itself fails."""

    archive: bytes  # what it holds at first
    limits: SandboxLimits
    setup: str = "true"  # a command that then prepares it
    place: str = "/work"  # where commands see it
    visible: Sequence[str] = ()  # paths of the user's that commands may read
    variables: Mapping[str, str] = field(default_factory=dict)
    _holder: "subprocess.Popen[bytes] | None" = None
    _made: list[str] | None = None

    def run(self, command: str, output_bytes: int | None = None) -> Ran:
        if "\0" in command or len(command.encode()) > MAX_COMMAND_BYTES:
            return Ran(2, f"A command may have {MAX_COMMAND_BYTES} bytes, and no null byte.")
        limits = replace(self.limits, output_bytes=output_bytes or self.limits.output_bytes)
        status, _, output = self._sandbox(self._entry, command, limits)
        text = "[cut] " * output.cut + output.text()
        if status is None or status == KILLED:
            return Ran(KILLED, f"{text}\nKilled. A command may take {limits.seconds:g} s.")
        return Ran(status, text)

    def read(self, command: str, most_bytes: int = MB) -> bytes | None:
        """Runs a command of claw's own. Returns its standard output, or None if it failed or wrote too much."""
        status, out, _ = self._sandbox(self._entry, command, self._upkeep, out_bytes=most_bytes)
        return None if status != 0 or out.cut else bytes(out.kept[1:])

    def pack(self) -> bytes | None:
        most_bytes = (2 * self.limits.disk_mb + 64) * MB  # an archive has headers too
        return self.read("tar -cSf - .", most_bytes) if self._holder else self.archive

    def close(self) -> None:
        if self._holder:
            self._holder.communicate()
            self._holder = None

    @property
    def _upkeep(self) -> SandboxLimits:
        return replace(self.limits, seconds=UPKEEP_S, memory_mb=4096, processes=256, output_bytes=2000)

    @property
    def _entry(self) -> list[str]:
        """Not a cached_property, which before Python 3.12 would make all folders wait for each other."""
        self._made = self._made or self._make()
        return self._made

    def _make(self) -> list[str]:
        """Makes the folder. Returns the words that run a program in its namespace."""
        # Linux does not limit root's processes, so commands run as nobody. But nobody may be unable to reach `visible`.
        as_user = AS_NOBODY.split() if os.geteuid() == 0 else []
        if as_user and self.visible:
            outer, inner, owner, unshare, enter = [], as_user, NOBODY, "", ""
        else:
            outer, inner, owner, unshare, enter = as_user, [], 0, "--unshare-user --uid 0 --gid 0", "--user"
        words = [*outer, _bwrap(), *f"{unshare} --dev-bind / / --tmpfs /tmp --dir {HELD}".split()]
        for index, path in enumerate(self.visible):
            words += ["--ro-bind", path, f"/tmp/{index}"]
        words += ["sh", "-c", "echo $$; exec cat"]
        pipe = subprocess.PIPE
        self._holder = subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, cwd="/", **DETACHED)
        assert self._holder.stdout
        process = self._holder.stdout.readline().decode().strip()
        if not process.isdigit():
            raise _not_started(process)

        entry = [*outer, *f"nsenter --target {process} --mount {enter} --preserve-credentials".split()]
        files = FREE_FILES + FILES_PER_MB * self.limits.disk_mb
        options = f"size={self.limits.disk_mb}m,nr_inodes={files},mode=755,uid={owner},gid={owner}"
        mount = [*entry, "mount", "-n", "-t", "tmpfs", "-o", options, "tmpfs", HELD]
        status, _, errors = capture(mount, b"", UPKEEP_S, (1, 2000), env=VARIABLES, cwd="/")
        if status != 0:
            raise _not_started(errors.text())

        entry += inner
        status, _, errors = self._sandbox(entry, f"tar -xpf - && {self.setup}", self._upkeep, self.archive)
        if status != 0:
            remedy = "Raise env.limits.disk_mb." if "No space" in errors.text() else "Mend the task."
            raise ClawError(f"The working folder could not be filled ({first_line(errors.text())}). {remedy}")
        return entry

    def _sandbox(
        self, entry: list[str], command: str, limits: SandboxLimits, given: bytes = b"", out_bytes: int = 0
    ) -> Captured:
        if not self._holder or self._holder.poll() is not None:  # its number may be another process's by now
            raise _not_started("the process that held the folder has ended")
        words = [*entry, _bwrap(), *ISOLATION.split()]
        for path in map(Path, VISIBLE):
            if path.is_symlink():
                words += ["--symlink", str(path.readlink()), str(path)]
            else:
                words += ["--ro-bind-try", str(path), str(path)]
        for writable in ("/tmp", "/dev/shm"):
            words += ["--size", str(limits.disk_mb * MB), "--tmpfs", writable]
        for name, value in self.variables.items():
            words += ["--setenv", name, value]
        for index, shown in enumerate(self.visible):
            words += ["--ro-bind", f"/tmp/{index}", shown]
        words += ["--bind", HELD, self.place, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]
        sizes = limits.seconds, limits.processes, limits.memory_mb * 1024, limits.disk_mb * 1024
        words += ["bash", "-c", SUPERVISOR, "bash", *map(str, sizes), self.place, command, "6" if out_bytes else "3"]
        owner = NOBODY if os.geteuid() == 0 else None
        kept = out_bytes + 1, limits.output_bytes
        ran = capture(words, given, limits.seconds + UPKEEP_S, kept, pipe_owner=owner, env=VARIABLES, cwd="/")
        if not ran.out.kept:
            raise _not_started(ran.errors.text())
        return ran


def run_once(command: str, archive: bytes, limits: SandboxLimits) -> Ran:
    with closing(Folder(archive, limits)) as folder:
        return folder.run(command, MB)


def is_program(name: str) -> bool:
    """Whether a command finds this program on its PATH."""
    return shutil.which(name, path=VARIABLES["PATH"]) is not None


@cache
def require_sandbox() -> None:
    """Commands are never run without one."""
    remedy = "On Linux, install bubblewrap 0.8 or newer and util-linux, and allow unprivileged user namespaces."
    if not shutil.which("bwrap"):
        raise ClawError(f"This environment runs commands only in a sandbox, and there is no bwrap. {remedy}")
    try:
        run_once("true", pack_files({}), SandboxLimits())
    except (OSError, ClawError) as error:
        remedy = APPARMOR_REMEDY if APPARMOR_DENIAL.search(str(error)) else remedy
        problem = f"This environment runs commands only in a sandbox, and it fails: {first_line(error)}."
        raise ClawError(f"{problem} {remedy}") from error


def _bwrap() -> str:
    return shutil.which("bwrap") or "bwrap"


def _not_started(output: str) -> ClawError:
    return ClawError(f"The sandbox did not start: {first_line(output or 'it gave no reason')}")
