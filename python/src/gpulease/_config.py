"""Finds and reads `client.toml`, as the command line does."""

import hashlib
import json
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ._errors import ConfigError

StrPath = str | os.PathLike[str]
_SYSTEM_CONFIG = Path("/etc/gpulease/client.toml")
_REMEDY = "start a cluster with `gpulease up`, run `gpulease login`, or name a config with GPULEASE_CONFIG"


@dataclass(frozen=True)
class Config:
    path: str
    endpoints: tuple[str, ...]
    token: str = field(repr=False)
    ca: str = field(repr=False)
    # The file of coordinators that have been learned of, which the command line keeps too.
    memory: str


def is_address(text: object) -> bool:
    found = isinstance(text, str) and re.fullmatch(r"(?:\[[0-9A-Fa-f:.]+\]|[\w.-]+):(\d{1,5})", text, re.ASCII)
    return bool(found and int(found[1]) < 65536)


def _home(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or os.path.expanduser(default))


def _parse(text: str) -> dict[str, Any]:
    # Imported here, since the keeper reads no config and sees no installed package.
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return dict(tomllib.loads(text))


def find(named: StrPath | None) -> Config:
    state = _home("XDG_STATE_HOME", "~/.local/state")
    usual = [state / "gpulease/client.toml", _home("XDG_CONFIG_HOME", "~/.config") / "gpulease/client.toml"]
    of_job = os.environ.get("GPULEASE_JOB_CONFIG", "")
    existing = filter(os.path.exists, [*map(str, usual), of_job, str(_SYSTEM_CONFIG)])
    chosen = os.environ.get("GPULEASE_CONFIG")
    # The file that a job was submitted with need not be on its node, or be for its account to read.
    if chosen and of_job and chosen == os.environ.get("GPULEASE_SUBMITTED_CONFIG") and not os.access(chosen, os.R_OK):
        chosen = of_job
    path = os.path.abspath(named or chosen or next(existing, usual[0]))
    try:
        data = Path(path).read_bytes()
        table = _parse(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except FileNotFoundError:
        raise ConfigError(f"{path} does not exist; {_REMEDY}") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not TOML: {error}") from None

    endpoints, token, ca = table.get("endpoints"), table.get("token"), table.get("ca")
    if not isinstance(endpoints, list) or not endpoints or not all(map(is_address, endpoints)):
        raise ConfigError(f'{path}: endpoints is {endpoints!r}; list the coordinators as ["HOST:PORT", ...]')
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token):
        raise ConfigError(f"{path}: token is not a bearer token; an admin makes one with `gpulease token create`")
    if not isinstance(ca, str) or "BEGIN CERTIFICATE" not in ca:
        raise bad_ca(path)
    cluster = hashlib.sha256((ca.strip() + json.dumps(endpoints)).encode()).hexdigest()[:16]
    return Config(path, tuple(endpoints), token, ca, str(state / "gpulease-coordinators" / cluster))


def bad_ca(path: str) -> ConfigError:
    return ConfigError(f"{path}: ca is not a certificate in PEM; copy it from the cluster's ca.pem")
