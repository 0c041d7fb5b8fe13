"""The tools behind the nox sessions: the release table, environments, results and mutations."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
