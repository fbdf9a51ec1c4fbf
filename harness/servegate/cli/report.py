"""Make a summary, a junit file, a page, a table or an export from junit files and results folders."""

import argparse
import gc
import sys
from pathlib import Path

from servegate.cli import remark
from servegate.errors import InputError
from servegate.exports import inferencex, mad
from servegate.exports.points import points
from servegate.reports import table
from servegate.reports.ci import annotations, summary
from servegate.reports.inputs import Inputs, gather, read_planned
from servegate.reports.junit import to_xml
from servegate.reports.rows import complete
from servegate.reports.status import exit_status
from servegate.text import counted


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = "a junit file, a results folder, or a folder that holds either"
    add("inputs", nargs="*", type=Path, metavar="INPUT", help=text)
    forms = ("markdown", "junit", "html", "json", "csv", "mad", "inferencex")
    add("--format", choices=forms, default="markdown")
    add("-o", "--output", type=Path, metavar="FILE", help="instead of standard output")
    text = "the output of `servegate plan --format json` or `github`; its cells with no result are red"
    add("--planned", type=Path, metavar="FILE", help=text)
    add("--annotate", action="store_true", help="also print failures as GitHub annotations")
    add("--exit-code", action="store_true", help="exit as pytest would have for this run")
    text = "earlier runs, as results folders or junit files: tells new failures from known ones"
    add("--history", type=Path, action="append", metavar="DIR", help=text)
    text = "like --exit-code, but with `new` only a failure that --history has not seen makes it 1"
    add("--fail-on", choices=("any", "new"), help=text)


def run(args: argparse.Namespace) -> int:
    if args.fail_on == "new" and not args.history:
        raise InputError("--fail-on new cannot tell what is new without earlier runs; add --history DIR")
    planned = read_planned(args.planned) if args.planned else []
    inputs = Inputs()
    if args.inputs or not args.planned:
        inputs = gather(args.inputs, planned=planned, earlier=args.format == "html", output=args.output)
    inputs.rows = complete(inputs.rows, planned)
    if args.history:
        # Here, so that other reports do not wait for numpy.
        from servegate.reports.history.review import with_history

        # Reading makes millions of objects, and no cycles for the collector to find.
        gc.set_threshold(100_000)
        inputs = with_history(inputs, args.history)
    for problem in inputs.problems:
        remark(problem)
    _write(_render(inputs, args.format), args.output)
    if args.annotate:
        # The runner reads both streams, and standard output may be going into the report's file.
        for line in annotations(inputs.rows):
            print(line, file=sys.stdout if args.output else sys.stderr)
    status = exit_status(inputs.rows, only_new=args.fail_on == "new")
    if status and args.fail_on == "new" and not any(row["history"] == "new" for row in inputs.rows):
        remark("no test got to run, so any of them may have a new failure")
    return status if args.exit_code or args.fail_on else 0


def _render(inputs: Inputs, form: str) -> str:
    if form == "markdown":
        return summary(inputs.rows, bad_nodes=inputs.bad_nodes)
    if form == "junit":
        return to_xml(inputs.rows)
    if form in ("json", "csv"):
        return table.to_json(inputs.rows) if form == "json" else table.to_csv(inputs.rows)
    if form == "html":
        # Here, so that the text formats do not wait for jinja2.
        from servegate.reports.page.document import page

        return page(inputs)
    if not inputs.runs:
        raise InputError(
            f"--format {form} needs result.json, which junit does not hold; give results folders"
        )
    results = [each.result for each in inputs.runs]
    trusted = list(points(results))
    ran = [outcome for result in results for outcome in result.outcomes if outcome.kind == "perf"]
    if unset := sum(bool(each.rate or (each.perf and each.perf.search)) for each in ran):
        remark(f"left out {counted(unset, 'perf test')} with no set concurrency, which this format needs")
    if count := len(ran) - unset - len(trusted):
        remark(f"left out {counted(count, 'perf point')} with no measurement to trust")
    return mad.to_csv(trusted) if form == "mad" else inferencex.to_json(trusted)


def _write(text: str, path: Path | None) -> None:
    """As UTF-8, whatever the locale. Not by renaming: the path may be /dev/stdout or a step's summary."""
    if path is None:
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode())
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give -o a file that can be written") from None
