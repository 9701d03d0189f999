"""Turns the rows of an evaluation into sentences: what is caught, what is not, and what to change."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from toposentry.report.wording import plural
from toposentry.stats.intervals import Estimate

if TYPE_CHECKING:
    from toposentry.evaluation.results import Evaluation

# An attack counts as caught from the first rate on, and as partly caught from the second.
_CAUGHT, _PARTLY_CAUGHT = 0.9, 0.5
_WIDE_INTERVAL = 0.2
# A harmless change may be flagged this many times as often as alpha before it counts as a problem.
_TOLERATED = 2
_MAX_NAMED = 5

Rates = Mapping[str, Estimate]


@dataclass(frozen=True)
class Conclusion:
    """What an evaluation shows about one detector, in sentences. `Evaluation.conclusion` returns it.

    An attack counts as caught if at least 90% of its images are called `attacked`. For a detector that never
    gives that verdict, any flag counts. A batch detector is judged on its largest wholly changed batches.

    Attributes:
        detector: The detector that the sentences are about. It is `default` if that was evaluated. Otherwise
            it is the one that catches the most attacks, with a preference for those that judge single images
            and those that leave harmless changes alone.
        headline: One sentence that says how many of the attacks it catches.
        caught: Sentences on the attacks that it catches.
        missed: Sentences on the attacks that it misses, and on those that were not measured.
        false_alarms: Sentences on the clean and harmlessly changed images that it flags.
        changes: Sentences on what to change, in the deployment or in the next evaluation.
        attack_rates: The share that is caught, by the title of each attack.
        harmless_rates: The share that gets any verdict but `clean`, by the title of each harmless set.
    """

    detector: str
    headline: str
    caught: tuple[str, ...]
    missed: tuple[str, ...]
    false_alarms: tuple[str, ...]
    changes: tuple[str, ...]
    attack_rates: Rates
    harmless_rates: Rates

    def sections(self) -> dict[str, tuple[str, ...]]:
        """Return the sentences under their headings, without any heading that has none."""
        sections = {
            "What is caught": self.caught,
            "What is not": self.missed,
            "False alarms": self.false_alarms,
            "What to change": self.changes,
        }
        return {heading: sentences for heading, sentences in sections.items() if sentences}


@dataclass(frozen=True)
class _Record:
    """How one detector fared, by the title of each set of images.

    `hits` counts the verdict that the detector gives to attacks, and `flags` counts any verdict but clean.
    `attacks` is the part of `hits` that is about attacks. `batch_size` is 0 unless it is a batch detector.
    """

    name: str
    hits: Rates
    flags: Rates
    attacks: Rates
    tells_attacks: bool
    batch_size: int

    @property
    def unit(self) -> str:
        """What the rates are shares of."""
        return f"batches of {self.batch_size:,}" if self.batch_size else "images"

    @property
    def worst_false_alarm(self) -> float:
        """The highest rate at which a harmless set gets the verdict that attacks get."""
        return max((rate.value for title, rate in self.hits.items() if title not in self.attacks), default=0)


def conclude(evaluation: Evaluation) -> Conclusion:
    """Return the conclusion that the rows of `evaluation` support."""
    records = [_record(evaluation, cost.detector) for cost in evaluation.costs]

    def merit(record: _Record) -> tuple[bool, bool, bool, float]:
        caught = fmean([rate.value for rate in record.attacks.values()] or [-1])
        is_quiet = record.worst_false_alarm <= _TOLERATED * evaluation.alpha
        return record.name == "default", not record.batch_size, is_quiet, caught

    best = max(records, key=merit)
    caught = {title: rate for title, rate in best.attacks.items() if rate.value >= _CAUGHT}
    weak = {title: rate for title, rate in best.attacks.items() if title not in caught}
    harmless = {title: rate for title, rate in best.flags.items() if title not in best.attacks}
    noisy = {title: rate for title, rate in harmless.items() if rate.value > _TOLERATED * evaluation.alpha}
    changes = [
        *_against_misses(evaluation, best, weak, records),
        *_against_false_alarms(evaluation, harmless, noisy),
        *_next_evaluation(evaluation, best),
    ]
    return Conclusion(
        detector=best.name,
        headline=_headline(best, len(caught), bool(noisy)),
        caught=tuple(_caught(best, caught, len(records))),
        missed=(*_missed(evaluation, best, weak), *_evasion(evaluation)),
        false_alarms=tuple(_false_alarms(evaluation, best, harmless, noisy)),
        changes=tuple(changes or ["Nothing in these results calls for a change."]),
        attack_rates=best.attacks,
        harmless_rates=harmless,
    )


def _record(evaluation: Evaluation, name: str) -> _Record:
    rows = [row for row in evaluation.images if row.detector == name]
    flags, size = {row.images: row.flagged for row in rows}, 0
    if not rows:
        whole = [row for row in evaluation.batches if row.detector == name and row.changed in (0, row.size)]
        size = max((row.size for row in whole if row.changed and row.images != "One class"), default=0)
        flags = {row.images: row.flagged for row in whole if row.size == size}
    tells_attacks = any(row.attacked.value for row in rows)
    hits = {row.images: row.attacked for row in rows} if tells_attacks else flags
    titles = [source.images for source in evaluation.sources if not source.is_harmless]
    attacks = {title: hits[title] for title in titles if title in hits}
    # A batch detector without any row still must not rank among the detectors of single images.
    return _Record(name, hits, flags, attacks, tells_attacks, size or int(not rows))


def _headline(best: _Record, caught: int, is_noisy: bool) -> str:
    subject, total = f"The {best.name} detector", len(best.attacks)
    if not total:
        return f"No attack was measured on the {best.name} detector, so what it catches is unknown."
    if total == 1:
        found = (
            f"{'reliably catches' if caught else 'does not reliably catch'} the one attack that was measured"
        )
    else:
        share = {0: "none of the", total: "both" if total == 2 else "all"}.get(caught, f"{caught} of the")
        found = f"reliably catches {share}{'' if share == 'both' else f' {total}'} attacks that were measured"
    return f"{subject} {found}{', and flags some harmless images too often' * is_noisy}."


def _caught(best: _Record, caught: Rates, detectors: int) -> Iterator[str]:
    if not best.attacks:
        return
    if caught:
        yield f"It catches {_CAUGHT:.0%} or more of the {best.unit} from {_named(caught)}."
    else:
        yield f"There is no attack for which it catches {_CAUGHT:.0%} of the {best.unit}."
    if not best.tells_attacks:
        yield "It never gave the verdict attacked, so a catch looks the same as a harmless change."
    if best.name != "default" and detectors > 1:
        yield f"This conclusion is about {best.name}, which did best of the {detectors} detectors."


def _missed(evaluation: Evaluation, best: _Record, weak: Rates) -> Iterator[str]:
    partly = {title: rate for title, rate in weak.items() if rate.value >= _PARTLY_CAUGHT}
    if mostly := {title: rate for title, rate in weak.items() if title not in partly}:
        yield f"It catches under half of {_named(mostly)}."
    if partly:
        yield f"It catches only part of {_named(partly)}."
    if more := {title: best.flags[title] for title in weak if best.flags[title].value > weak[title].high}:
        yield f"Counting altered as well as attacked, it flags more of {_named(more)}."
    for reason in evaluation.unmeasured:
        yield f"Not measured, so unknown: {reason}."
    attacks = (source.images for source in evaluation.sources if not source.is_harmless)
    if untested := [title for title in attacks if title not in best.attacks]:
        yield f"Not measured, as there were too few images for its batches: {', '.join(untested)}."


def _evasion(evaluation: Evaluation) -> Iterator[str]:
    if not evaluation.evasions:
        yield "Attackers who aim at the detector itself were not tested, and can do much better."
        return
    passing: dict[str, float] = {}
    for row in evaluation.evasions:
        share = row.fooled.value * (row.clean.value if row.clean else 0)
        passing[row.attacker] = max(passing.get(row.attacker, 0), share)
    shares = "; ".join(f"{share:.0%} {attacker.lower()}" for attacker, share in passing.items())
    yield f"Attackers who know the default detector fool the model and pass as clean this often: {shares}."


def _false_alarms(evaluation: Evaluation, best: _Record, harmless: Rates, noisy: Rates) -> Iterator[str]:
    if clean := harmless.get("Clean"):
        caveat = " The excess may be sampling error." if clean.low <= evaluation.alpha < clean.value else ""
        yield (
            f"It flags {clean.value:.1%} of clean {best.unit} (probably {_interval(clean)}), where alpha "
            f"allows {100 * evaluation.alpha:g}%.{caveat}"
        )
    changed = {title: rate for title, rate in harmless.items() if title != "Clean"}
    if often := {title: rate for title, rate in changed.items() if title in noisy}:
        worst = max(best.hits[title].value for title in often)
        attacked = f" It calls up to {worst:.0%} of such a set attacked." * best.tells_attacks
        yield f"It flags harmless changes too: {_named(often)}.{attacked}"
    elif changed:
        worst = max(rate.value for rate in changed.values())
        yield f"No harmless change is flagged more than {worst:.0%} of the time."


def _against_misses(
    evaluation: Evaluation, best: _Record, weak: Rates, records: list[_Record]
) -> Iterator[str]:
    if not weak:
        return
    if best.name != "default":
        yield "Add default to --detector, to see whether it catches more."
    tolerated = max(_TOLERATED * evaluation.alpha, best.worst_false_alarm)
    for rival in records:
        if rival.batch_size != best.batch_size or rival.worst_false_alarm > tolerated:
            continue
        # A difference counts only if the two intervals do not overlap.
        shared = {title: rate for title, rate in rival.attacks.items() if title in best.attacks}
        gains = {title: rate for title, rate in shared.items() if rate.low > best.flags[title].high}
        losses = {title: rate for title, rate in shared.items() if rate.high < best.attacks[title].low}
        if gains:
            cost = f", but less of {_named(losses)}" if losses else ""
            yield f"Consider fit --detector {rival.name}. It catches more of {_named(gains)}{cost}."
    whole = (row for row in evaluation.batches if row.detector == best.name and row.changed == row.size)
    sizes: dict[str, int] = {}
    for row in whole:
        if row.images in weak and row.flagged.value >= _CAUGHT:
            sizes[row.images] = min(row.size, sizes.get(row.images, row.size))
    if sizes and not best.batch_size:
        listed = _joined([f"{size:,} images of {title}" for title, size in sizes.items()])
        yield f"Scan each sender's images together. It flags nearly every batch of {listed}."
    yield (
        "Keep another check, such as human review, where one missed image is costly. A higher --alpha "
        "catches more, and flags more clean images."
    )


def _against_false_alarms(evaluation: Evaluation, harmless: Rates, noisy: Rates) -> Iterator[str]:
    if "Clean" in harmless and harmless["Clean"].low > evaluation.alpha:
        yield "Fit on more clean images, which keeps the rate of false alarms closer to alpha."
    if noisy.keys() - {"Clean"}:
        yield "If your real images have the harmless changes that it flags, include some when you fit."


def _next_evaluation(evaluation: Evaluation, best: _Record) -> Iterator[str]:
    widest = max(best.attacks.items(), key=lambda item: item[1].high - item[1].low, default=None)
    if widest and widest[1].high - widest[1].low > _WIDE_INTERVAL:
        count = next(source.count for source in evaluation.sources if source.images == widest[0])
        yield (
            f"Raise --images before you rely on these rates. That of {widest[0]} rests on "
            f"{plural(count, 'image')}, and could be anywhere from {_interval(widest[1])}."
        )
    if not best.attacks:
        yield "Evaluate again with a stronger attack, a larger --eps, or more images."
    if best.name == "default" and not evaluation.evasions:
        yield "Add --evade to measure attackers who aim at the detector."


def _named(rates: Rates) -> str:
    return _joined([f"{title} ({rate.value:.0%})" for title, rate in rates.items()])


def _joined(names: list[str]) -> str:
    if len(names) > _MAX_NAMED + 1:
        names = [*names[:_MAX_NAMED], f"{len(names) - _MAX_NAMED:,} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _interval(rate: Estimate) -> str:
    return f"{rate.low:.0%} to {rate.high:.0%}"
