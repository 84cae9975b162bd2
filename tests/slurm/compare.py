#!/usr/bin/env python3
"""Runs each case under Slurm and under gpulease, and prints where their answers differ.

Slurm needs root, and Debian's slurmctld, slurmd, slurmdbd, slurm-client and mariadb-server.
GPULEASE_BIN names the program; the default is the debug build.
"""

import argparse
import difflib
import subprocess
import sys
from fnmatch import fnmatch

import casebook
from runner import run
from schedulers import SCHEDULERS, site_with


def report(case: casebook.Case, expected: str, found: str, labels: tuple[str, str]) -> bool:
    """Prints the difference, and returns whether there is one."""
    if found != expected:
        print(f"=== {case.name} ({case.file.name})")
        sys.stdout.writelines(difflib.unified_diff(expected.splitlines(True), found.splitlines(True), *labels, n=2))
    return found != expected


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="patterns for the names of cases or of their files")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--record", action="store_true", help="run only Slurm, and store its answers")
    mode.add_argument("--replay", action="store_true", help="run only gpulease, against the stored answers")
    mode.add_argument("--shell", choices=SCHEDULERS, help="open a shell on the login node of a new site")
    parser.add_argument("--lanes", type=int, default=4, help="how many sites run side by side")
    parser.add_argument("--patience", type=int, default=60, help="the seconds after which a case is stopped")
    args = parser.parse_args()
    if args.shell:
        with site_with(args.shell) as site:
            return subprocess.run(site.enter_as_user(["bash"]), check=False).returncode

    every = casebook.read()
    cases = [c for c in every if any(fnmatch(name, given) for name in (c.name, c.file.stem) for given in args.names)]
    if not cases:
        parser.error("no case has such a name")
    faults = 0
    if not args.replay:
        answers = run("slurm", cases, args.lanes, args.patience)
        for case in cases:
            faults += report(case, case.slurm, answers[case.name], ("recorded", "Slurm now"))
            case.slurm = answers[case.name]
        if args.record:
            casebook.write(every)
            return 0
    answers = run("gpulease", cases, args.lanes, args.patience)
    differing = [c for c in cases if report(c, c.expected, answers[c.name], (c.exception or "Slurm", "gpulease"))]
    known = sum(bool(case.exception) for case in cases if case not in differing)
    alike = len(cases) - known - len(differing)
    print(f"{len(cases)} cases: {alike} as under Slurm, {known} known exceptions, {len(differing)} unexpected")
    return int(bool(faults or differing))


if __name__ == "__main__":
    sys.exit(main())
