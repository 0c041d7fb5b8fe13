"""Write the audit's API data from the wheels of all releases: ``python -m matrix.api``."""

import json

from matrix import ROOT, api_facts, environments
from te_compat._src.testing.releases import BY_VERSION

PATH = ROOT / "te_compat" / "_src" / "audit" / "api" / "facts.json"


def render(facts_by_release):
    """One line for each name, holding its facts at the releases that change them."""
    lines = []
    for key in sorted(set().union(*facts_by_release.values())):
        changes, last = {}, None
        for version, facts in facts_by_release.items():
            if facts.get(key) != last:
                last = changes[version] = facts.get(key)
        lines.append(f'"{key}":{json.dumps(changes, separators=(",", ":"))}')
    names = ",\n".join(lines)
    return f'{{"releases":{json.dumps(list(facts_by_release))},\n"names":{{\n{names}\n}}}}\n'


if __name__ == "__main__":
    facts = {version: api_facts.read(environments.wheel(version)) for version in BY_VERSION}
    PATH.write_text(render(facts), encoding="utf-8")
