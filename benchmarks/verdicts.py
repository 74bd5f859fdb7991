"""How often each rule of the findings says "supported", without an effect and with one."""

from joblib import Parallel, delayed
from planted_tables import NULLS, RULES, effect_size, nulls_of, share_supported

from benchmarks.timing import header, line

TRIALS = 200


def cells(rule):
    false = {name: share_supported(rule, null, 0, TRIALS) for name, null in nulls_of(rule).items()}
    size = effect_size(rule)
    power = share_supported(rule, NULLS["Sampling error alone"], size, TRIALS)
    return *(f"{false[name]:.1%}" if name in false else "" for name in NULLS), size, f"{power:.1%}"


def verdicts():
    header("Rule", *NULLS, "Effect", "Found")
    found = Parallel(-1, return_as="generator")(delayed(cells)(rule) for rule in RULES)
    for rule, own in zip(RULES, found, strict=True):
        line(f"`{rule}`", *own)
