"""Runs a measurement's processes: bounded in time, and with nothing left behind."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

TIME_LIMIT_SECONDS = 180


class Failure(Exception):
    pass


@dataclass
class Command:
    role: str
    arguments: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    cores: list[int] | None = None


def unwind_on_signals() -> None:
    signals = signal.SIGINT, signal.SIGTERM, signal.SIGHUP

    def unwind(received: int, _frame: object) -> None:
        # A second Ctrl-C must not interrupt the cleaning up.
        for each in signals:
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + received)

    for each in signals:
        signal.signal(each, unwind)


@contextmanager
def running(command: Command, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    def prepare() -> None:
        # The alarm outlives exec, and ends the process even if this one is killed.
        signal.alarm(TIME_LIMIT_SECONDS)
        if command.cores:
            os.sched_setaffinity(0, command.cores)

    with (
        open(folder / f"{command.role}.out", "wb") as output,
        open(folder / f"{command.role}.err", "wb") as errors,
    ):
        try:
            process = subprocess.Popen(
                command.arguments,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                cwd=folder,
                env={**os.environ, **command.environment, "TMPDIR": str(folder)},
                preexec_fn=prepare,  # noqa: PLW1509 (there is only one thread)
                start_new_session=True,
            )
        except OSError as error:
            raise Failure(
                f"cannot start {Path(command.arguments[0]).name}: {error.strerror}"
            ) from None
    try:
        yield process
    finally:
        # SIGTERM first, on which pserver bench waits for its own children.
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def why_it_ended(role: str, status: int, folder: Path) -> str:
    if status == -signal.SIGALRM:
        return f"the {role} took more than {TIME_LIMIT_SECONDS} s"
    lines = (folder / f"{role}.err").read_text(errors="replace").strip().splitlines()
    return (
        lines[-1] if lines and status > 0 else f"the {role} ended with status {status}"
    )


def output_of(commands: list[Command], folder: Path) -> str:
    """What the first command prints. The others serve it, and are ended afterwards."""
    with ExitStack() as stack:
        processes = [stack.enter_context(running(each, folder)) for each in commands]
        while all(process.poll() is None for process in processes):
            time.sleep(0.1)
        if processes[0].poll() == 0:
            return (folder / f"{commands[0].role}.out").read_text()
        raise Failure(
            next(
                why_it_ended(command.role, process.returncode, folder)
                for command, process in zip(commands, processes)
                if process.returncode is not None
            )
        )
