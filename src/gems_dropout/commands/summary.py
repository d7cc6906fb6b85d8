"""The tables with which `gems-dropout run` ends."""

from collections.abc import Sequence

from gems_dropout.backend.stats import Stats, summed
from gems_dropout.commands.messages import Options, ProcessReport
from gems_dropout.comparing.optimizers import NO_STEPS
from gems_dropout.fusion.excluding import no_match
from gems_dropout.fusion.reporting.report import Report
from gems_dropout.fusion.reporting.sites import merged
from gems_dropout.runtime.wording import counted
from gems_dropout.stock.table import SDPA


def _why_nothing_was_served(reports: Sequence[ProcessReport], options: Options, lost: int) -> str:
    if any(report.ops.handed_back_calls for report in reports):
        return "each went to stock, for the reasons in the table"
    if any(report.ops.idle_calls for report in reports):
        return "none had anything to drop, as in eval or at p = 0"
    if lacks := sorted({report.lack for report in reports if report.lack}):
        return f"there was nothing to serve, because {'; '.join(lacks)}"
    if any(report.ceded for report in reports):
        return "no dropout call reached the ops that were left to us"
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
    by_backend = sum(op.bytes_not_saved + op.output_bytes_not_saved for op in ops.values())
    saved = (by_backend + sum(report.fused_bytes_not_saved for report in calling)) / 2**20
    calls = f"{f'{fused:,} fused, ' * bool(sites)}{ops.served_calls:,} served, {ops.handed_back_calls:,} left to stock"
    idle = [f"{counted(evaluated, 'call')} of fused modules in eval"] * bool(evaluated)
    idle += [f"{counted(ops.idle_calls, 'dropout call')} in eval or at p = 0"] * bool(ops.idle_calls)
    of_sites = sites.totals(is_served=ops.served_calls > 0, is_sdpa_served=ops[SDPA].triton_calls > 0)
    return [
        *[f"gems-dropout: {of_sites}"] * bool(sites),
        f"gems-dropout: training calls of {counted(len(calling), 'process')}{where}: {calls}",
        f"gems-dropout: over all steps they spared at least {saved:,.1f} MiB that stock saves for backward",
        *[f"gems-dropout: counted apart, since they drop nothing: {' and '.join(idle)}"] * bool(idle),
    ]


def _unmatched(reports: Sequence[ProcessReport], options: Options) -> list[str]:
    fusing = [report for report in reports if not report.lack]
    names = [name for name in options.exclude if fusing and all(name in report.unmatched for report in fusing)]
    nearest = [next(filter(None, [report.unmatched[name] for report in fusing]), None) for name in names]
    return [f"gems-dropout: --exclude has {no_match(*pair)}" for pair in zip(names, nearest, strict=True)]


def _comparison(reports: Sequence[ProcessReport], options: Options) -> list[str]:
    if not options.compare or any(report.has_compared for report in reports):
        return []
    # A launcher's process takes no steps, and says less than its ranks.
    reasons = sorted(filter(None, [report.why_not_compared for report in reports]), key=lambda each: each == NO_STEPS)
    return [f"gems-dropout: {reasons[0] if reasons else 'nothing was compared, because no process reported'}."]


def summary(reports: Sequence[ProcessReport], options: Options, *, lost: int = 0) -> str:
    """`lost` counts the processes that ended without a report."""
    calling = [report for report in reports if report.has_calls]
    ops, sites = (
        summed(report.ops for report in calling),
        Report(merged(site for each in reports for site in each.sites)),
    )
    lines = _totals(calling, ops, sites) if calling else []
    lines += [f"\n{rows}" for rows in (sites.rows(), ops.rows()) if rows]
    if not ops.served_calls and not any(site.fused_calls for site in sites):
        lines.append(f"gems-dropout: no call was served: {_why_nothing_was_served(reports, options, lost)}.")
    if ceded := sorted({name for report in reports for name in report.ceded}):
        lines.append(f"gems-dropout: the job registered kernels of its own, which took over {', '.join(ceded)}.")
    if lost:
        lines.append(f"gems-dropout: the counts of {counted(lost, 'process')} that did not exit normally are missing.")
    return "\n".join([*lines, *_unmatched(reports, options), *_comparison(reports, options)])
