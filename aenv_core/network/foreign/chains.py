"""Finds where a firewall drops what none of its rules allows, and plans our rules there.

Ours go just before that point, so the operator's rules about particular traffic still come first.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Side = Literal["in", "out"]

SIDES: Mapping[str, Sequence[Side]] = {
    "forward": ("in", "out"),
    "input": ("in",),
    "output": ("out",),
}
"""By hook. The home's own table has judged a sandbox's packets at each."""


class Opening(NamedTuple):
    """What one of aenv's rules accepts."""

    side: Side
    prefix: str


class Rule(NamedTuple):
    number: int
    """By which its firewall knows it."""
    verdict: str = ""
    """If it applies to all packets: accept, drop, return, jump or goto."""
    target: str = ""
    opening: Opening | None = None
    returns_some: bool = False


@dataclass
class Chain:
    hook: str = ""
    drops: bool = False
    """By its policy."""
    rules: list[Rule] = field(default_factory=list)


class Addition(NamedTuple):
    chain: str
    before: Rule | None
    """None at the chain's end."""
    side: Side


class Plan(NamedTuple):
    additions: list[Addition]
    removals: list[tuple[str, Rule]]


Chains = Mapping[str, Chain]
Points = Mapping[tuple[str, Side], int]
"""By chain and side, the index of the rule that ours must come just before."""


def default_drops(chains: Chains) -> Points:
    points: dict[tuple[str, Side], int] = {}
    for base, chain in chains.items():
        for verdict, name, index in _fates(chains, base) if chain.hook in SIDES else ():
            if verdict == "drop" or chain.drops:
                points |= {(name, side): index for side in SIDES[chain.hook]}
    return points


def _fates(chains: Chains, name: str) -> list[tuple[str, str, int]]:
    """Where packets that no rule singles out are dropped, or return from this chain.

    A chain that drops all that it has not sent back, as ufw's `ufw-not-local`, does both.
    """
    rules, fates, some_return = chains[name].rules, [], False
    for index, rule in enumerate(rules):
        some_return |= rule.returns_some
        if rule.target in chains:
            inner = _fates(chains, rule.target)
            fates += [fate for fate in inner if fate[0] == "drop"]
            if any(fate[0] == "return" for fate in inner):
                if rule.verdict == "jump":
                    continue
                some_return = True
        elif rule.verdict == "drop":
            fates.append(("drop", name, index))
        elif rule.verdict not in ("accept", "return"):
            continue
        return (
            [*fates, ("return", name, index)] if some_return or rule.verdict == "return" else fates
        )
    return [*fates, ("return", name, len(rules))]


def beginnings(chains: Chains) -> Points:
    """Before all of each hooked chain's own rules."""
    return {
        (name, side): next(
            (n for n, rule in enumerate(chain.rules) if not rule.opening), len(chain.rules)
        )
        for name, chain in chains.items()
        for side in SIDES.get(chain.hook, ())
    }


def plan(chains: Chains, points: Points, prefix: str) -> Plan:
    """Leaves one rule for the links with this prefix at each point, and none elsewhere."""
    missing, removals = dict(points), []
    for name, chain in chains.items():
        for index, rule in enumerate(chain.rules):
            if rule.opening and rule.opening.prefix == prefix:
                point = missing.get((name, rule.opening.side), -1)
                if index < point and all(other.opening for other in chain.rules[index:point]):
                    del missing[name, rule.opening.side]
                else:
                    removals.append((name, rule))
    additions = [
        Addition(name, next(iter(chains[name].rules[point:]), None), side)
        for (name, side), point in missing.items()
    ]
    return Plan(additions, removals)
