"""A client for the JSON API of a running daemon."""

import base64
import http.client
import json
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import msgspec

from proftail.common.errors import UserError
from proftail.common.version import get_version

TIMEOUT_SECONDS = 10
MAX_RESPONSE_BYTES = 64 << 20
_STATUS_MESSAGES = {
    401: "a valid user name and password are required; give --user",
    403: "an allowed client certificate is required; give --cert-file and --key-file",
    503: "the daemon is still starting",
}


class ApiClient:
    """An HTTP client that ignores the environment's proxy settings. Every failure raises `UserError`."""

    def __init__(self, url: str, credentials: tuple[str, str] | None, tls: ssl.SSLContext | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"{'https' if tls else 'http'}://{url}")
            self._address = (parts.hostname or "127.0.0.1", parts.port)
        except ValueError as error:
            raise UserError(f"bad URL: {error}") from None
        if parts.username is not None:
            raise UserError("a password in a URL shows in `ps`; use --user and --password-file")
        if parts.scheme != "https" and (tls or parts.scheme != "http"):
            raise UserError(f"{url}: the URL must start with https://{'' if tls else ' or http://'}")
        self._prefix = parts.path.removesuffix("/metrics").rstrip("/")
        self.url = f"{parts.scheme}://{parts.netloc}{self._prefix}"
        self._tls = (tls or ssl.create_default_context()) if parts.scheme == "https" else None
        if self._tls:  # A CA made by a plain `openssl req -x509` has no key usage extension.
            self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self._headers = {}
        if credentials:
            token = base64.b64encode(":".join(credentials).encode(errors="surrogateescape"))
            self._headers["Authorization"] = f"Basic {token.decode()}"

    def fetch_response[T](self, route: str, response_type: type[T], query: Mapping[str, object] = frozendict()) -> T:
        """Return the body of `/api/v1/ROUTE` as a `response_type`."""
        try:
            status, body = self._send_request(f"{self._prefix}/api/v1/{route}?{urlencode(query)}")
        except ssl.SSLCertVerificationError as error:
            cause = f"its certificate is not trusted ({error.verify_message}); see --ca-file"
        except ssl.SSLError as error:
            cause = f"TLS failed ({error.reason}); check the scheme and the client certificate"
        except ConnectionRefusedError:
            cause = "connection refused; is `proftail serve` running there?"
        except ConnectionResetError, http.client.HTTPException:
            cause = "no HTTP answer; check whether it needs https://, and any client certificate"
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or str(error)
        else:
            if status == 200:
                with suppress(ValueError, RecursionError):
                    document = json.loads(body)  # Unlike msgspec, it accepts lone surrogates.
                    if isinstance(document, dict) and "version" in document:
                        _check_daemon_version(str(document["version"]))
                    return msgspec.convert(document, response_type)
            cause = _STATUS_MESSAGES.get(status, f"this is not proftail's API (HTTP {status})")
        raise UserError(f"{self.url}: {cause}")

    def _send_request(self, target: str) -> tuple[int, bytes]:
        """Send a GET request for `target`, and return the status and up to `MAX_RESPONSE_BYTES` of the body."""
        connection = (
            http.client.HTTPSConnection(*self._address, timeout=TIMEOUT_SECONDS, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(*self._address, timeout=TIMEOUT_SECONDS)
        )
        try:
            connection.request("GET", target, headers=self._headers)
            response = connection.getresponse()
            return response.status, response.read(MAX_RESPONSE_BYTES)
        finally:
            connection.close()


def _check_daemon_version(daemon_version: str) -> None:
    """Raise `UserError` if the daemon's minor version is below this program's, since its API lacks fields."""
    daemon_release, client_release = (
        list(map(int, re.findall(r"\d+", text)[:2])) for text in (daemon_version, get_version())
    )
    if daemon_release < client_release:
        raise UserError(f"the daemon has version {daemon_version}, which is older than {get_version()}; upgrade it")


def create_tls_context(ca_file: Path | None, cert_file: Path | None, key_file: Path | None) -> ssl.SSLContext | None:
    """Return a client TLS context, or None if no file is given. Raises `UserError` if a file cannot be loaded."""
    if key_file and not cert_file:
        raise UserError("--key-file requires --cert-file")
    try:
        context = ssl.create_default_context(cafile=ca_file) if ca_file or cert_file else None
    except OSError as error:
        raise UserError(f"{ca_file}: cannot load a PEM certificate: {error.strerror}") from None
    try:
        if context and cert_file:
            context.load_cert_chain(cert_file, key_file)
    except OSError as error:
        raise UserError(f"{cert_file}: cannot load it with its key: {error.strerror}") from None
    return context
