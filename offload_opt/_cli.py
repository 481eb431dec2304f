"""The `offload-opt` command."""

import argparse
import sys
from collections.abc import Sequence

from offload_opt import _compat, _plan_command
from offload_opt._tools import doctor
from offload_opt.llm import api, declaring
from offload_opt.llm.console import InputError, Interrupted, printable


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="offload-opt", description="Fine-tune with optimizer offloading, or plan it."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check this machine and print what to set")
    api.add_flags(commands.add_parser("finetune", help=api.SUMMARY))
    planning = commands.add_parser("plan", help=_plan_command.SUMMARY)
    declaring.add_flags(planning, _plan_command.Flags)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    flags = vars(_parser().parse_args(argv))
    command = flags.pop("command")
    _compat.avoid_absent_accelerators(cpu_only=command == "plan" or bool(flags.get("plan")))
    try:
        if command == "plan":
            given = declaring.checked(_plan_command.Flags, flags)
            return _plan_command.run(_plan_command.Flags(**given))
        if command == "finetune":
            api.finetune(**flags)
            return 0
        for line in doctor.examine():
            print(line, flush=True)
        return 0
    except (ImportError, InputError, OSError, RuntimeError, TypeError, ValueError) as error:
        print(printable(f"offload-opt: {error}"), file=sys.stderr)
        return 2
    except Interrupted as stop:
        return stop.exit_status
    except KeyboardInterrupt:
        return 130
