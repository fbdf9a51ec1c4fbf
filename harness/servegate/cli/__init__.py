"""The `servegate` command. Each subcommand is a module, imported only when it is asked for."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from servegate.errors import InputError
from servegate.text import InertStream, inert, nearest, printable, replace_unencodable

COMMANDS = {
    "run": "start each selected cell's server and test it",
    "plan": "list cells, and show what a run of them would do; needs no GPU",
    "check": "find mistakes in catalog files; needs no GPU",
    "doctor": "check that this machine can run the cells, without loading a model",
    "serve": "start a cell's server and leave it up",
    "repro": "run a cell again exactly as its results folder records it",
    "clean": "remove the servers that dead runs left behind",
    "pin": "pin image tags to digests and model branches to revisions",
    "build": "build the images that cells add on top of their own (overlays)",
    "import": "make cells from the files of ATOM, MAD, InferenceX or vLLM's recipes",
    "report": "make a summary, junit file, page or export from results",
    "baseline": "store runs as the baseline for later ones",
    "compare": "show what differs between two results, or rank a sweep",
    "bisect": "find the first bad image",
    "submit": "run each cell as a Slurm job",
}
BAD_INPUT, INTERRUPTED, NOTHING_SELECTED = 4, 2, 5
_USAGE = """usage: servegate COMMAND [--help]

Tells whether a model still serves correctly and fast on an engine image, and if not, why.
A cell is one model on one engine, with its image, flags and tests. A catalog is a YAML file of cells.

{}

Start with `servegate run -m smoke`, which needs no GPU."""


class ArgumentParser(argparse.ArgumentParser):
    """Reports a bad command line as any other bad input."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def main(argv: Sequence[str] | None = None) -> int:
    replace_unencodable()
    words = list(sys.argv[1:] if argv is None else argv)
    if words[1:] and words[0] == "help" and words[1] in COMMANDS:
        words = [words[1], "--help"]
    if not words or words[0] in ("-h", "--help", "help"):
        print(_USAGE.format("\n".join(f"  {name:<9} {text}" for name, text in COMMANDS.items())))
        return 0 if words else BAD_INPUT
    if words[0] == "--version":
        print("servegate", version("servegate"))
        return 0

    from servegate.record.verdict import FaultError

    try:
        status = _dispatch(words[0], words[1:])
        sys.stdout.flush()
        return status
    except InputError as error:
        return _complain(BAD_INPUT, str(error))
    except FaultError as error:
        fault = error.fault
        return _complain(1, f"{fault.verdict}: {fault.cause}", fault.evidence, *fault.log_tail, fault.advice)
    except BrokenPipeError:
        # As after `| head`. Python would complain again when it flushes on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        return _complain(1, str(error))
    except KeyboardInterrupt:
        return _complain(INTERRUPTED, "interrupted")


def _dispatch(name: str, words: Sequence[str]) -> int:
    if name not in COMMANDS:
        fix = f"did you mean {close}?" if (close := nearest(name, COMMANDS)) else "see `servegate --help`"
        raise InputError(f"there is no command {name!r}; {fix}")
    module = import_module(f"servegate.cli.{'import_' if name == 'import' else name}")
    parser = ArgumentParser(
        prog=f"servegate {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    module.configure(parser)
    if name in ("run", "submit"):
        from servegate.reports.stale import mark_stale_for

        # First, as the command may yet be refused or killed.
        mark_stale_for(words, only_if_named=False)
    # A command that starts pytest declares `rest`, and gets there the words that it does not know.
    if parser.get_default("rest") is None:
        args = parser.parse_args(words)
    else:
        args, rest = parser.parse_known_args(words)
        args.rest = rest
    args.words = words
    # These two print annotations, and defuse all else themselves.
    if name in ("report", "submit"):
        return int(module.run(args))
    with redirect_stdout(InertStream(sys.stdout)), redirect_stderr(InertStream(sys.stderr)):
        return int(module.run(args))


def remark(text: str) -> None:
    print(inert(f"servegate: {printable(text, 2000)}"), file=sys.stderr)


def _complain(status: int, first: str, *more: str) -> int:
    print(f"servegate: {first}", *filter(None, more), sep="\n  ", file=InertStream(sys.stderr))
    return status
