"""Times pserver beside its peers, and writes results.json, table.md and plot.svg."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from contenders import Peer, Programs, measure_peer, measure_pserver
from jobs import JOBS, NOTES, Job
from plot import write_plot
from processes import Failure, unwind_on_signals
from table import markdown

WORKLOADS = list(dict.fromkeys(job.workload for job in JOBS))
# A workload of pserver bench, or a peer.
Contender = str | Peer


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--pserver", required=True, type=os.path.abspath, help="the program")
    add("--mxnet_python", default=sys.executable, help="an interpreter that has MXNet")
    add("--output", required=True, type=Path, help="the folder for results and scratch")
    add("--workloads", default=",".join(WORKLOADS), help="default: %(default)s")
    add("--rounds", default=3, type=int, help="default: %(default)s")
    arguments = parser.parse_args()
    arguments.workloads = arguments.workloads.split(",")
    for name in arguments.workloads:
        if name not in WORKLOADS:
            parser.error(
                f"there is no workload '{name}'; choose from {', '.join(WORKLOADS)}"
            )
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}, expected at least 1")
    if "/" in arguments.mxnet_python:
        arguments.mxnet_python = os.path.abspath(arguments.mxnet_python)
    return arguments


def measure(
    jobs: list[Job], rounds: int, programs: Programs, parent: Path
) -> tuple[dict[Contender, list[Any]], dict[Contender, str]]:
    """Each contender's figures by round, and why any peer failed."""
    samples: dict[Contender, list[Any]] = {}
    for job in jobs:
        samples[job.workload] = []
        samples.update((peer, []) for peer in job.peers)
    failures: dict[Contender, str] = {}
    for number in range(1, rounds + 1):
        for contender, figures in samples.items():
            if contender in failures:
                continue
            with tempfile.TemporaryDirectory(prefix="scratch-", dir=parent) as scratch:
                folder = Path(scratch).resolve()
                if isinstance(contender, str):
                    print(f"Round {number} of {rounds}: {contender}", file=sys.stderr)
                    figures.append(measure_pserver(contender, programs, folder))
                    continue
                try:
                    figures.append(measure_peer(contender, programs, folder))
                except Failure as failure:
                    print(f"  {contender.column} failed: {failure}", file=sys.stderr)
                    failures[contender] = str(failure)
    return samples, failures


def summarize(
    job: Job, samples: dict[Contender, list[Any]], failures: dict[Contender, str]
) -> dict[str, Any]:
    ours = [results[job.result or job.workload] for results in samples[job.workload]]
    row: dict[str, Any] = {
        "job": job.label,
        "rounds": ours,
        "peers": {},
        "failures": {},
    }
    for key in "p50", "ceiling", "ratio":
        if all(key in result for result in ours):
            row[key] = statistics.median(result[key] for result in ours)
    for peer in job.peers:
        if peer in failures:
            row["failures"][peer.column] = failures[peer]
            continue
        p50 = statistics.median(figures[job.figure] for figures in samples[peer])
        row["peers"][peer.column] = {
            "p50": p50,
            "rounds": samples[peer],
            **asdict(peer),
        }
    if row["peers"]:
        row["best_peer"] = min(row["peers"], key=lambda name: row["peers"][name]["p50"])
        row["lead"] = row["peers"][row["best_peer"]]["p50"] / row["p50"]
    return row


def answer_of(*command: str) -> str | None:
    try:
        return subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, cwd=Path(__file__).parent
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def describe_setup(programs: Programs) -> dict[str, Any]:
    query = "import importlib.metadata as m, sys; print(m.version(sys.argv[1]))"
    homes = {
        "torch": programs.python,
        "safetensors": programs.python,
        "mxnet": programs.mxnet_python,
    }
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (
        line.split(":")[1].strip() for line in lines if line.startswith("model name")
    )
    return {
        "cpu": next(models, os.uname().machine),
        "cores": len(os.sched_getaffinity(0)),
        "commit": answer_of("git", "describe", "--always", "--dirty") or "unknown",
        "versions": {
            name: answer_of(python, "-c", query, name) or "missing"
            for name, python in homes.items()
        },
    }


def main() -> None:
    arguments = parse_arguments()
    unwind_on_signals()
    programs = Programs(arguments.pserver, sys.executable, arguments.mxnet_python)
    jobs = [job for job in JOBS if job.workload in arguments.workloads]
    output = arguments.output
    output.mkdir(parents=True, exist_ok=True)
    setup = describe_setup(programs)
    try:
        samples, failures = measure(jobs, arguments.rounds, programs, output)
    except Failure as failure:
        sys.exit(f"pserver bench failed: {failure}")
    rows = [summarize(job, samples, failures) for job in jobs]
    results = {**setup, "rounds": arguments.rounds, "notes": NOTES, "rows": rows}
    table = markdown(results)
    (output / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    (output / "table.md").write_text(table)
    write_plot(results, output / "plot.svg")
    print(f"\n{table}\nWrote results.json, table.md and plot.svg in {output}")


if __name__ == "__main__":
    main()
