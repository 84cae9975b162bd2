"""Reads and writes the files in cases/.

A case is a line `=== NAME`, a Bash script, a line `--- slurm`, and what the script printed under Slurm. Where
gpulease answers otherwise, its answer follows a line `--- refused: REASON` or `--- differs: REASON`.
"""

import re
from dataclasses import dataclass
from pathlib import Path

CASES = Path(__file__).resolve().parent / "cases"


@dataclass
class Case:
    file: Path
    name: str
    script: str
    slurm: str
    exception: str = ""
    gpulease: str = ""

    @property
    def expected(self) -> str:
        return self.gpulease if self.exception else self.slurm

    def __str__(self) -> str:
        exception = f"--- {self.exception}\n{self.gpulease}" if self.exception else ""
        return f"=== {self.name}\n{self.script}--- slurm\n{self.slurm}{exception}"


def tidy(text: str) -> str:
    return "".join(line.rstrip() + "\n" for line in text.rstrip().splitlines())


def parse(file: Path, text: str) -> Case:
    name, _, text = text.partition("\n")
    script, _, answers = text.partition("--- slurm\n")
    slurm, *exception = re.split(r"^--- ((?:refused|differs): .+)\n", answers, flags=re.MULTILINE)
    return Case(file, name, tidy(script), tidy(slurm), *([exception[0], tidy(exception[1])] if exception else []))


def read() -> list[Case]:
    files = sorted(CASES.glob("*.txt"))
    return [parse(file, text) for file in files for text in re.split(r"(?m)^=== ", file.read_text())[1:]]


def write(cases: list[Case]) -> None:
    for file in {case.file for case in cases}:
        file.write_text("\n".join(str(case) for case in cases if case.file == file))
