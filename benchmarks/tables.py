"""Markdown tables of a race's results."""

import statistics

from benchmarks import timing


def show(header, rows):
    """Print each row as it comes."""
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|", flush=True)
    for cells in rows:
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    print()


def figure(value):
    """Three significant digits, and no exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}" if value else "0"


def ms(result):
    return result.excuse or figure(statistics.median(result.ms))


def time_over(result, base):
    return result.excuse or base.excuse or figure(timing.ratio(result.ms, base.ms))


def scratch_mib(result):
    known = result.scratch_bytes or not result.excuse
    return f"{result.scratch_bytes / 2**20:,.0f}" if known else "-"
