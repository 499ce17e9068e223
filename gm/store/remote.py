"""Moving objects between DVC's cache and a remote that is no folder.

DVC moves only what a pointer names, and the pointers of earlier commits are not on disk. So each transfer runs in a
scratch DVC project that has the real one's remotes and cache, and one pointer that lists the wanted hashes.
"""

from __future__ import annotations

import http.client
import os
import ssl
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Collection
from pathlib import Path

import msgspec

from gm.errors import StoreError
from gm.store.dvc import Dvc, Remote, run_dvc
from gm.store.dvc_config import editing_config
from gm.store.dvc_settings import Options, Settings, remote_section

_ANSWER_SECONDS = 5  # the time that s3fs allows for a connection
_ATTEMPTS = "2"  # for each S3 request: botocore's default is five with growing pauses, and s3fs retries on top of that
_WEB_SCHEMES = {"http": "http", "https": "https", "webdav": "http", "webdavs": "https"}
_POINTER = "wanted.dvc"
# The variables by which DVC's drivers are given a file. A relative one would be looked for in the scratch project.
_FILE_VARIABLES = (
    "AWS_CA_BUNDLE",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
)


def fetch(dvc: Dvc, remote: Remote, hashes: Collection[str]) -> None:
    """Fill the cache. Unlike `dvc pull --force`, this never deletes a working file."""
    _run(dvc, remote, hashes, "fetch")


def push(dvc: Dvc, remote: Remote, hashes: Collection[str]) -> None:
    _run(dvc, remote, hashes, "push")


def absent(dvc: Dvc, remote: Remote, hashes: Collection[str]) -> set[str]:
    """The objects that the remote lacks. `dvc push` exits with 0 even when it had nothing to send."""
    printed = _run(dvc, remote, hashes, "status", "--cloud", "--json")
    states = msgspec.json.decode(printed.strip().splitlines()[-1], type=dict[str, str])
    return {md5 for md5, state in states.items() if state in ("new", "missing")}


def _run(dvc: Dvc, remote: Remote, hashes: Collection[str], *command: str) -> str:
    if any(remote.options.get(option, "").lower() == "true" for option in ("version_aware", "worktree")):
        raise StoreError(f"The remote {remote} names files by path, and gm needs them by hash. Use another remote.")
    _require_answer(remote)
    with tempfile.TemporaryDirectory(prefix="gm-") as folder:
        scratch = Path(folder)
        with editing_config(scratch / ".dvc" / "config") as config:
            config.update(_settings(dvc, remote))
        outs = [{"md5": md5, "hash": "md5", "path": md5} for md5 in sorted(set(hashes))]
        (scratch / _POINTER).write_bytes(msgspec.json.encode({"outs": outs}))  # JSON is YAML
        try:
            return run_dvc(scratch, *command, _POINTER, DVC_SITE_CACHE_DIR=str(scratch / ".dvc/site"), **_variables())
        except StoreError as error:
            raise StoreError(f"The remote {remote} could not be used. {error}") from error


def _settings(dvc: Dvc, remote: Remote) -> Settings:
    return {
        "core": {"no_scm": "true", "check_update": "false", "remote": remote.name},
        "cache": {"dir": str(dvc.cache.root), **({"shared": "group"} if dvc.cache.is_shared else {})},
        remote_section(remote.name): _with_certificates(dvc, remote),
    }


def _with_certificates(dvc: Dvc, remote: Remote) -> Options:
    """DVC looks for a relative `ssl_verify` from wherever it is started, which is the project's root as a rule."""
    given = remote.options.get("ssl_verify", "true")
    if given.lower() in ("true", "false"):
        return remote.options
    found = next((path for path in (dvc.root / given, Path(given).absolute()) if path.exists()), None)
    if found is None:
        raise StoreError(
            f"The remote {remote} checks certificates against {dvc.root / given}, which is not there. Correct it with "
            f"`dvc remote modify {remote.name} ssl_verify PATH`."
        )
    return {**remote.options, "ssl_verify": str(found)}


def _variables() -> dict[str, str]:
    given = {name: Path(os.environ[name]) for name in _FILE_VARIABLES if os.environ.get(name)}
    files = {name: str(path.absolute()) for name, path in given.items() if path.exists()}
    return {**files, "AWS_MAX_ATTEMPTS": os.environ.get("AWS_MAX_ATTEMPTS", _ATTEMPTS)}


def _require_answer(remote: Remote) -> None:
    """DVC waits for over a minute on a server that is silent. Any answer will do here, even a refusal."""
    address = _address(remote)
    if address is None:
        return
    opener = urllib.request.OpenerDirector()  # without the handlers that follow redirects and raise on a status
    for handler in (urllib.request.ProxyHandler(), urllib.request.HTTPHandler(), urllib.request.HTTPSHandler()):
        opener.add_handler(handler)
    try:
        opener.open(urllib.request.Request(address, method="HEAD"), timeout=_ANSWER_SECONDS).close()
    except (OSError, http.client.HTTPException, ValueError) as error:
        reason = getattr(error, "reason", error)
        if not isinstance(reason, ssl.SSLError):  # the server is there, and DVC has its own certificate settings
            raise StoreError(
                f"The remote {remote} cannot be reached: {address} gives no answer ({reason}). Check the network, and "
                f"the settings of {remote.name!r} in `dvc config --list`."
            ) from error


def _address(remote: Remote) -> str | None:
    """The remote's web server, if its settings name one."""
    url, bucket = remote.url, ""
    if url.startswith("s3://"):
        bucket = "/" + urllib.parse.quote(url.split("/")[2])
        variables = (os.environ.get(name) for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"))
        url = next(filter(None, (remote.options.get("endpointurl"), *variables)), "")
    parts = urllib.parse.urlsplit(url)
    scheme = _WEB_SCHEMES.get(parts.scheme)
    return f"{scheme}://{parts.netloc.rpartition('@')[2]}{bucket}" if scheme else None
