"""The tables with which `gems-dropout run` ends."""

from collections.abc import Sequence

from gems_dropout.backend.stats import Stats, summed
from gems_dropout.commands.messages import Options, ProcessReport
from gems_dropout.comparing.optimizers import NO_STEPS
from gems_dropout.fusion.excluding import no_match
from gems_dropout.fusion.records import Route
from gems_dropout.fusion.reporting.report import Report
from gems_dropout.fusion.reporting.sites import merged
from gems_dropout.runtime.wording import counted, wrapped


def _why_nothing_ran(reports: Sequence[ProcessReport], options: Options, lost: int) -> str:
    idle = [site for report in reports for site in report.sites if site.route == Route.IDLE]
    if any(report.ops.fallback_calls for report in reports):
        return "each fell back to stock, for the reasons in the table"
    if advice := next(filter(None, [site.advice for site in idle]), None):
        return f"none had anything to drop. {advice}"
    if any(report.ops.idle_calls for report in reports):
        return "none had anything to drop, as in eval or at p = 0"
    if lacks := sorted({report.lack for report in reports if report.lack}):
        return "; ".join(lacks)
    if any(report.ceded for report in reports):
        return "no dropout call reached an op that the job's own kernels had not taken over"
    if lost:
        return "the processes that reported made none"
    if not reports:
        return "no process on this machine imported torch with our PYTHONPATH, in a Python that has gems_dropout"
    unseen = ["inside SDPA's fused kernels without --attention"] * (not options.attention)
    unseen += ["on CPU tensors"] * (not all(report.is_interpreted for report in reports))
    unseen += ["under torch.compile without --compiled"] * (not options.compiled)
    return "no dropout call reached the backend" + f", which never sees those {' or '.join(unseen)}" * bool(unseen)


def _totals(calling: Sequence[ProcessReport], ops: Stats, sites: Report) -> list[str]:
    where = ", in Triton's interpreter" * any(report.is_interpreted for report in calling)
    fused, evaluated = sum(site.fused_calls for site in sites), sum(site.eval_calls for site in sites if site.pattern)
    in_triton = f"{fused:,} fused, {ops.triton_calls:,}" if sites else f"{ops.triton_calls:,}"
    calls = f"{in_triton} ran in Triton, {ops.fallback_calls:,} fell back to stock"
    saved = max(report.bytes_not_saved for report in calling) / 2**20
    idle = [f"{counted(evaluated, 'call')} of fused modules in eval"] * bool(evaluated)
    idle += [f"{counted(ops.idle_calls, 'dropout call')} in eval or at p = 0"] * bool(ops.idle_calls)
    return [
        *[sites.totals()] * bool(sites),
        f"training calls of {counted(len(calling), 'process')}{where}: {calls}",
        *[f"in a step, a process holds at least {saved:,.1f} MiB less for backward than with stock"] * (saved >= 0.1),
        *[f"counted apart, since they drop nothing: {' and '.join(idle)}"] * bool(idle),
    ]


def _said(lines: Sequence[str]) -> list[str]:
    """A table may follow a line."""
    parts = [line.partition("\n") for line in lines]
    return [wrapped(f"gems-dropout: {first}") + "".join(rest) for first, *rest in parts]


def _unmatched(reports: Sequence[ProcessReport], options: Options) -> list[str]:
    fusing = [report for report in reports if not report.lack]
    names = [name for name in options.exclude if fusing and all(name in report.unmatched for report in fusing)]
    nearest = [next(filter(None, [report.unmatched[name] for report in fusing]), None) for name in names]
    return [f"--exclude has {no_match(*pair)}" for pair in zip(names, nearest, strict=True)]


def _comparison(reports: Sequence[ProcessReport], options: Options) -> list[str]:
    unfinished = [report.unfinished_comparison for report in reports]
    if not options.compare or None in unfinished:
        return []
    # A launcher's process takes no steps, and says less than its ranks.
    reasons = sorted(filter(None, unfinished), key=lambda each: each == NO_STEPS)
    return reasons[:1] or ["nothing was compared, because no process reported."]


def summary(reports: Sequence[ProcessReport], options: Options, *, lost: int = 0) -> str:
    """`lost` counts the processes that ended without a report."""
    calling = [report for report in reports if report.has_calls]
    ops, sites = (
        summed(report.ops for report in calling),
        Report(merged(site for each in reports for site in each.sites)),
    )
    tables, notes = [f"\n{rows}" for rows in (sites.rows(), ops.rows()) if rows], []
    if not ops.triton_calls and not any(site.fused_calls for site in sites):
        notes.append(f"no dropout ran in Triton: {_why_nothing_ran(reports, options, lost)}.")
    if ceded := sorted({name for report in reports for name in report.ceded}):
        notes.append(f"the job registered kernels of its own, which took over {', '.join(ceded)}.")
    if lost:
        notes.append(f"the counts of {counted(lost, 'process')} that did not exit normally are missing.")
    notes += [*_unmatched(reports, options), *_comparison(reports, options)]
    return "\n".join([*_said(_totals(calling, ops, sites) if calling else []), *tables, *_said(notes)])
