"""The web configuration file that Prometheus exporters share: TLS, users and extra headers.

The format is https://github.com/prometheus/exporter-toolkit/blob/master/docs/web-configuration.md.
An unsupported key is an error, so that no protection is silently missing.
"""

import re
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec
lazy import yaml

from proftail.common.errors import UserError
from proftail.exporters.http.tls import TlsSection

type _HeaderName = Literal[
    "Content-Security-Policy",
    "Strict-Transport-Security",
    "X-Content-Type-Options",
    "X-Frame-Options",
    "X-XSS-Protection",
]
_BCRYPT_HASH = re.compile(r"\$2[aby]\$(0[4-9]|[12]\d|3[01])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}")
_YAML_NULL_TAG = "tag:yaml.org,2002:null"


class WebConfigError(UserError):
    """An invalid web configuration. The message names the file and the key, and never contains a secret."""


class _HttpSection(msgspec.Struct, forbid_unknown_fields=True):
    http2: str | None = None  # Accepted and ignored, since every client can fall back to HTTP/1.1.
    headers: dict[_HeaderName, str | None] | None = None

    def __post_init__(self) -> None:
        for name, value in (self.headers or {}).items():
            if value and not value.strip().isprintable():
                raise ValueError(f"the header {name} must be one line of text")


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    tls_server_config: TlsSection | None = None
    http_server_config: _HttpSection | None = None
    basic_auth_users: dict[str, str] | None = None

    def __post_init__(self) -> None:
        for user, password_hash in (self.basic_auth_users or {}).items():
            if not _BCRYPT_HASH.fullmatch(password_hash):
                raise ValueError(f"basic_auth_users.{user} is not a bcrypt hash; make one with `htpasswd -nBC 10`")


@dataclass(frozen=True)
class WebConfig:
    """The validated TLS, authentication and header settings."""

    tls: ssl.SSLContext | None = None
    requires_certificate: bool = False
    allowed_sans: frozenset[str] | None = None
    users: Mapping[str, bytes] = field(default_factory=dict)  # Maps a user name to its bcrypt hash.
    headers: Mapping[str, str] = field(default_factory=dict)
    files: tuple[Path, ...] = ()  # Every file that the configuration was read from.


class WebConfigFile:
    """Reloads the file at `path` when it changes, so that renewing a certificate needs no restart.

    The constructor raises `WebConfigError`. After that, an invalid change is passed to `on_error` once, and the last
    valid configuration remains in effect.
    """

    def __init__(self, path: Path | None, on_error: Callable[[str], object]) -> None:
        self._path, self._on_error = path, on_error
        self._config = load_web_config(path)
        self._file_versions = self._get_file_versions()
        self._last_error = ""

    def get_config(self) -> WebConfig:
        """Return the configuration, after reloading it if one of its files has changed."""
        # After an error, the file that gets corrected may be one that the last valid configuration does not list.
        if self._path and (self._last_error or self._file_versions != self._get_file_versions()):
            try:
                self.reload_from(self._path)
            except WebConfigError as error:
                if str(error) != self._last_error:
                    self._last_error = str(error)
                    self._on_error(self._last_error)
        return self._config

    def reload_from(self, path: Path | None) -> None:
        """Load `path` and watch it from now on. On `WebConfigError`, the configuration is unchanged."""
        file_versions = self._get_file_versions()  # Before the read, so that a concurrent write is noticed.
        config = load_web_config(path)
        # A partly written file is valid YAML too, and must not disable authentication.
        if any(old and not new for old, new in zip(*map(_get_protections, (self._config, config)), strict=True)):
            raise WebConfigError(f"{path or self._path}: removing a protection needs a restart")
        if config.tls and not self._config.tls:
            raise WebConfigError(f"{path}: switching TLS on needs a restart")
        self._path, self._config, self._file_versions, self._last_error = path, config, file_versions, ""

    def _get_file_versions(self) -> list[tuple[int, int, int]]:
        """Return the inode, size and ctime of each configuration file, or an empty list if one cannot be read."""
        try:
            return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in map(Path.stat, self._config.files)]
        except OSError:
            return []


def _get_protections(config: WebConfig) -> tuple[object, ...]:
    return config.tls, config.requires_certificate, config.allowed_sans, config.users


def load_web_config(path: Path | None) -> WebConfig:
    """Return the configuration in `path`, or the empty one for None. Raises `WebConfigError`."""
    if path is None:
        return WebConfig()
    try:
        return _build_config(_parse_yaml(path.read_bytes()) or {}, path)
    except OSError as error:
        raise WebConfigError(f"{error.filename or path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # Its full text would quote the line, which may contain a secret.
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise WebConfigError(f"{path}: not valid YAML at line {line_number}: {error.problem}") from None
    except yaml.YAMLError, RecursionError:
        raise WebConfigError(f"{path}: not YAML text") from None
    except ValueError as error:
        raise WebConfigError(f"{path}: {error}") from None


def _parse_yaml(content: bytes) -> object:
    """Parse `content` with every scalar but null as a string, so that a user may be named `no` or `007`."""

    class StringLoader(yaml.BaseLoader):
        pass

    StringLoader.add_implicit_resolver(_YAML_NULL_TAG, re.compile(r"(?:~|null|)\Z"), None)
    StringLoader.add_constructor(_YAML_NULL_TAG, lambda _loader, _node: None)
    return yaml.load(content, StringLoader)


def _build_config(parsed_yaml: Any, path: Path) -> WebConfig:
    """Validate `parsed_yaml` and return its `WebConfig`. File names in it are relative to the directory of `path`."""
    document = msgspec.convert(parsed_yaml, _Document)
    tls = document.tls_server_config or TlsSection()
    headers = (document.http_server_config or _HttpSection()).headers or {}
    return WebConfig(
        tls=tls.create_context(path.parent) if parsed_yaml.get("tls_server_config") else None,
        requires_certificate=tls.requires_certificate,
        allowed_sans=tls.client_allowed_sans,
        users={user: password_hash.encode() for user, password_hash in (document.basic_auth_users or {}).items()},
        headers={name: value.strip() for name, value in headers.items() if value},
        files=(path, *(path.parent / name for name in (tls.cert_file, tls.key_file, tls.client_ca_file) if name)),
    )
