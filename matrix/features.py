"""What the support page claims of each feature. The `te` sessions fail if a claim is false.

A case is a name under which a test records how its call was served.
"""

from dataclasses import dataclass

from packaging.version import Version

CUDNN = 9, 26
"""The claims are for the modelled machine as it is by default."""


@dataclass(frozen=True)
class Claim:
    served: str
    """One of "native", "polyfilled" and "refused"."""
    cases: tuple[str, ...]
    since: str = ""
    """The first release that serves it so, if not all do."""
    before: str = "polyfilled"
    where: str = ""
    """The part of the feature that this is about, if not the whole."""
    in_steps: bool = False
    """te_compat builds it above the planner, so the test records how one step was served."""

    def on(self, release):
        is_older = self.since and Version(release) < Version(self.since)
        return self.before if is_older else self.served

    def holds(self, release, served):
        return self.on(release) == (
            "polyfilled" if self.in_steps and served == "native" else served
        )


@dataclass(frozen=True)
class Feature:
    name: str
    claims: tuple[Claim, ...]
    real_cases: tuple[str, ...] = ()
    """What shows it on the real kernel, if not the claims' own cases."""
    needs_ranks: bool = False
    """On the real kernel, only a run with several processes shows it."""
    caveat: str = ""
    """How the real kernel's runs fall short."""

    @property
    def cases(self):
        return tuple(case for claim in self.claims for case in claim.cases)


def _feature(name, *claims, **others):
    return Feature(name, claims, **others)


def _native(*cases, **others):
    return Claim("native", cases, **others)


def _polyfilled(*cases, **others):
    return Claim("polyfilled", cases, **others)


FEATURES = (
    _feature(
        "Packed documents, padding and cross-attention",
        _native("packed causal", "packed, no mask, fp16", "lengths", "cross", "cross top-left"),
    ),
    _feature("Grouped key heads", _native("packed GQA", "packed MQA, size 128", since="1.13")),
    _feature(
        "Causal window",
        _native("packed window", since="2.1"),
        _polyfilled("cross window", where="Top-left, in cross-attention"),
    ),
    _feature("Two-sided window", _native("packed two-sided", "unpacked two-sided", since="2.12")),
    _feature(
        "Bottom-right alignment",
        _native("cross bottom-right", since="2.1"),
        _native("cross bottom-right window", since="2.2", where="With a window"),
    ),
    _feature(
        "Sinks",
        _native("packed sinks", "packed sinks with a window", "unpacked sinks", since="2.10"),
    ),
    _feature(
        "Dropout",
        _native("dropout"),
        _native("window with dropout", since="2.20", where="Unpacked, with a window"),
    ),
    _feature(
        "Bias or dense mask",
        _polyfilled(
            "bias", "bias for each row", "window with bias", "packed bias", "mask", "packed mask"
        ),
    ),
    _feature("Bias or mask over keys alone", _polyfilled("bias over keys", "mask over keys")),
    _feature(
        "Bidirectional blocks and branches",
        _polyfilled("blocks with a window", "branches"),
    ),
    _feature("Decoding from a cache", _polyfilled("decoding")),
    _feature(
        "Odd or unequal head sizes",
        _polyfilled("head size 72", "head sizes 20 and 140"),
        _native("unequal head sizes", since="2.5", where="192 with 128"),
    ),
    _feature("Log-sum-exp with the largest logit", _polyfilled("log-sum-exp and largest logit")),
    _feature("Soft cap", Claim("refused", ("soft cap",))),
    _feature(
        "Packed documents on an A100",
        _polyfilled(
            "A100's route, few documents", "A100's route, any documents", "A100's route, long rows"
        ),
        caveat="forced on a Hopper GPU",
    ),
    _feature(
        "Sharded batches and heads", _native("sharded"), needs_ranks=True, caveat="with one GPU"
    ),
    _feature(
        "Context parallelism",
        _polyfilled("all-to-all", where="All-to-all", in_steps=True),
        _polyfilled("sharded ring", since="1.13", before="refused", where="Ring", in_steps=True),
        _polyfilled(
            "sharded all_gather",
            since="2.1",
            before="refused",
            where="All-gather over chunks",
            in_steps=True,
        ),
        real_cases=("all-to-all", "steps of ring", "steps of all_gather"),
        caveat="in one process",
    ),
)
CLAIMS = {case: claim for x in FEATURES for claim in x.claims for case in claim.cases}


def objections(release, cudnn, outcomes, is_whole):
    """Where a modelled run contradicts the claims. A whole run must also show every one of them.

    `outcomes` are pairs of a case and what its test recorded.
    """
    found = [
        f"{case}: claimed {CLAIMS[case].on(release)} on {release}, but was {outcome['served']}"
        for case, outcome in outcomes
        if case in CLAIMS and not CLAIMS[case].holds(release, outcome["served"])
    ]
    if cudnn[:2] != CUDNN:
        found.append(f"the claims are for cuDNN {CUDNN}, but the model has {cudnn}")
    if is_whole:
        shown = {case for case, _ in outcomes}
        found += [f"{case}: no test showed it on {release}" for case in CLAIMS if case not in shown]
    return found
