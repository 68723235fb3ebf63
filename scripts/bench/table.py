"""The results as a Markdown table."""

from typing import Any

PEERS = ["torch", "MXNet", "safetensors"]


def rounded(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{rounded(seconds * 1e6)} µs"
    return f"{rounded(seconds * 1e3)} ms" if seconds < 1 else f"{rounded(seconds)} s"


def cells(row: dict[str, Any]) -> list[str]:
    ceiling = ["", ""]
    if "ceiling" in row:
        ceiling = [duration(row["ceiling"]), f"{rounded(row['ratio'])}x"]
    peers = {name: duration(peer["p50"]) for name, peer in row["peers"].items()}
    peers |= dict.fromkeys(row["failures"], "failed")
    lead = ""
    if "lead" in row:
        lead = f"{rounded(row['lead'])}x" + (" (slower)" if row["lead"] < 1 else "")
    times = [peers.get(name, "") for name in PEERS]
    return [row["job"], duration(row["p50"]), *ceiling, *times, lead]


def markdown(results: dict[str, Any]) -> str:
    rows = results["rows"]
    heading = ["job", "pserver", "ceiling", "ratio", *PEERS, "lead"]
    table = [heading, ["---"] + ["---:"] * (len(heading) - 1), *map(cells, rows)]
    versions = ", ".join(" ".join(pair) for pair in results["versions"].items())
    failures = {failure for row in rows for failure in row["failures"].items()}
    lines = "".join(f"| {' | '.join(line)} |\n" for line in table)
    reasons = "".join(f"- {name} failed: {why}\n" for name, why in sorted(failures))
    return f"""{lines}
- {results["cpu"]}, {results["cores"]} cores; commit {results["commit"]}; {versions}.
- Figures are medians over interleaved rounds ({results["rounds"]}). The ratio is pserver's time
  over the ceiling's, pair by pair, and the lead is the best peer's time over pserver's.
{results["notes"]}{reasons}"""
