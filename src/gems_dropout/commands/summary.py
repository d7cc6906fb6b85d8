"""The tables with which `gems-dropout run` ends."""

from collections.abc import Sequence

from gems_dropout.backend.stats import stats_table, summed
from gems_dropout.commands.messages import Options, ProcessReport
from gems_dropout.fusion.report import merged


def _processes(count: int) -> str:
    return f"{count} process{'es' * (count != 1)}"


def _why_nothing_was_served(reports: Sequence[ProcessReport], options: Options, lost: int) -> str:
    if any(op.stock_calls for report in reports for op in report.ops.values()):
        return "each went to stock, for the reasons in the table"
    if lacks := sorted({report.lack for report in reports if report.lack}):
        return f"there was nothing to serve, because {'; '.join(lacks)}"
    if lost:
        return "the processes that reported made none"
    if not reports:
        return "no process on this machine imported torch with our PYTHONPATH, in a Python that has gems_dropout"
    unseen = ["inside SDPA's fused kernels"]
    unseen += ["on CPU tensors"] * (not all(report.is_interpreted for report in reports))
    unseen += ["under torch.compile without --compiled"] * (not options.compiled)
    return f"no dropout call reached the backend, which never sees those {' or '.join(unseen)}"


def summary(reports: Sequence[ProcessReport], options: Options, *, lost: int = 0) -> str:
    """`lost` counts the processes that ended without a report."""
    calling = [report for report in reports if report.has_calls]
    ops, sites = summed(report.ops for report in calling), merged(site for each in reports for site in each.sites)
    lines = []
    if calling:
        where = ", in Triton's interpreter" * any(report.is_interpreted for report in calling)
        lines += [f"gems-dropout: dropout calls of {_processes(len(calling))}{where}", stats_table(ops)]
    if sites or (options.fuse and calling):
        lines += [f"\n{sites}" if calling else str(sites)]
    if not any(op.triton_calls for op in ops.values()) and not any(site.fused_calls for site in sites):
        lines.append(f"gems-dropout: no call was served: {_why_nothing_was_served(reports, options, lost)}.")
    if lost:
        lines.append(f"gems-dropout: the counts of {_processes(lost)} that did not exit normally are missing.")
    return "\n".join(lines)
