"""The `tls_server_config` section of the web configuration file."""

import re
import ssl
import tempfile
from pathlib import Path
from typing import Literal

import msgspec

type _VersionName = Literal["TLS12", "TLS13"]
_VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
_TLS13_SUITES = ("TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384", "TLS_CHACHA20_POLY1305_SHA256")


class TlsSection(msgspec.Struct, forbid_unknown_fields=True):
    """The field names are the file's keys. Each PEM is given inline, or as the name of a file."""

    cert: str | None = None
    cert_file: str | None = None
    key: str | None = None
    key_file: str | None = None
    client_ca: str | None = None
    client_ca_file: str | None = None
    client_auth_type: Literal["", "NoClientCert", "VerifyClientCertIfGiven", "RequireAndVerifyClientCert"] | None = None
    client_allowed_sans: frozenset[str] | None = None
    min_version: _VersionName | None = None
    max_version: _VersionName | None = None
    cipher_suites: list[str] | None = None
    prefer_server_cipher_suites: str | None = None

    @property
    def requires_certificate(self) -> bool:
        return self.client_auth_type == "RequireAndVerifyClientCert"

    def create_context(self, base_directory: Path) -> ssl.SSLContext:
        """Return the server's context. File names are relative to `base_directory`.

        Raises `OSError`, or `ValueError` with a message that contains no secret.
        """
        certificate = _read_pem("cert", self.cert, self.cert_file, base_directory)
        key = _read_pem("key", self.key, self.key_file, base_directory)
        client_ca = _read_pem("client_ca", self.client_ca, self.client_ca_file, base_directory)
        if (client_ca is None) != (self.client_auth_type in (None, "", "NoClientCert")):
            raise ValueError(
                "client_ca_file requires a verifying client_auth_type"
                if client_ca is not None
                else f"client_auth_type={self.client_auth_type} requires client_ca_file"
            )
        if self.client_allowed_sans is not None and not self.requires_certificate:
            raise ValueError("client_allowed_sans requires client_auth_type=RequireAndVerifyClientCert")
        if certificate is None or key is None:
            raise ValueError("tls_server_config requires both cert_file and key_file")

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._limit_protocols(context)
        try:
            if self.cert_file and self.key_file:
                context.load_cert_chain(base_directory / self.cert_file, base_directory / self.key_file, password="")
            else:  # Python loads a key only from a path.
                with tempfile.NamedTemporaryFile(buffering=0) as chain_file:
                    chain_file.write(key + b"\n" + certificate)
                    context.load_cert_chain(chain_file.name, password="")
        except ssl.SSLError:
            raise ValueError(
                "cert_file and key_file must be a PEM certificate and its matching key, without a passphrase"
            ) from None
        if client_ca is not None:
            # Each route rejects a missing certificate instead, so that health probes need none.
            context.verify_mode = ssl.CERT_OPTIONAL
            try:
                context.load_verify_locations(cadata=client_ca.decode("ascii", "ignore"))
            except ssl.SSLError, ValueError:
                raise ValueError("client_ca_file contains no PEM certificate") from None
        return context

    def _limit_protocols(self, context: ssl.SSLContext) -> None:
        """Apply the configured TLS versions and cipher suites to `context`. Raises `ValueError` if they are
        unusable.
        """
        context.minimum_version = _VERSIONS[self.min_version or "TLS12"]
        context.maximum_version = _VERSIONS[self.max_version or "TLS13"]
        if context.minimum_version > context.maximum_version:
            raise ValueError(f"min_version={self.min_version} exceeds max_version={self.max_version}")
        if str(self.prefer_server_cipher_suites).lower() == "false":
            context.options &= ~ssl.OP_CIPHER_SERVER_PREFERENCE
        supported_names = {cipher["name"] for cipher in context.get_ciphers()}
        # As in Go, the list only limits TLS 1.2.
        names = {suite: _get_openssl_name(suite) for suite in self.cipher_suites or () if suite not in _TLS13_SUITES}
        for suite, name in names.items():
            if name not in supported_names:
                raise ValueError(f"the cipher suite {suite} is not supported")
        if names:
            context.set_ciphers(":".join(names.values()))
        elif self.cipher_suites:
            context.minimum_version = ssl.TLSVersion.TLSv1_3


def _read_pem(key: str, inline_text: str | None, file_name: str | None, base_directory: Path) -> bytes | None:
    """Return the PEM given as `inline_text` under `key` or in the file `file_name`, or None if neither is set."""
    if inline_text and file_name:
        raise ValueError(f"{key} and {key}_file are mutually exclusive")
    if file_name:
        return (base_directory / file_name).read_bytes()
    return inline_text.encode() if inline_text else None


def _get_openssl_name(suite: str) -> str:
    """Convert an IANA name such as TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256 to ECDHE-RSA-AES128-GCM-SHA256."""
    return re.sub(r"^TLS_|WITH_|CBC_|(?<=AES)_|(?<=POLY1305)_SHA256", "", suite).replace("_", "-")
