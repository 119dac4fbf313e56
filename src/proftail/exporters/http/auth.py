"""Authenticates requests by client certificate and basic auth."""

import asyncio
import hashlib
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
lazy import bcrypt

from proftail.exporters.http.web_config import WebConfig

_BCRYPT_MAX_BYTES = 72  # bcrypt ignores password bytes beyond this length.


class Authenticator:
    """Enforces the authentication that a `WebConfig` requires, and caches verified passwords."""

    def __init__(self) -> None:
        # bcrypt is slow by design. Unverified passwords queue on this single thread, and a cached password never waits
        # behind them.
        self._bcrypt_executor = ThreadPoolExecutor(1, "bcrypt")
        self._verified_digests: dict[bytes, bytes] = {}  # Maps a bcrypt hash to a digest of its password.

    async def authenticate_request(self, request: web.Request, config: WebConfig) -> None:
        """Raise HTTP 403 for a missing or disallowed client certificate, or 401 for invalid credentials."""
        if config.requires_certificate:
            certificate = request.get_extra_info("peercert")
            if not certificate:
                raise web.HTTPForbidden(text="A client certificate is required.\n")
            subject_names = {name for _, name in certificate.get("subjectAltName", ())}
            if config.allowed_sans is not None and not subject_names & config.allowed_sans:
                raise web.HTTPForbidden(text="This client certificate is not allowed.\n")
        if config.users and not await self._has_valid_credentials(request.headers.get("Authorization", ""), config):
            raise web.HTTPUnauthorized(
                headers={"WWW-Authenticate": 'Basic realm="proftail", charset="UTF-8"'},
                text="A user name and password are required.\n",
            )

    async def _has_valid_credentials(self, authorization: str, config: WebConfig) -> bool:
        """Return whether the header value `authorization` has the name and password of a configured user."""
        scheme, _, encoded = authorization.partition(" ")
        try:
            user, colon, password = b64decode(encoded).partition(b":")
            password_hash = config.users.get(user.decode())
        except ValueError:
            return False
        if scheme.lower() != "basic" or not colon:
            return False
        password = password[:_BCRYPT_MAX_BYTES]
        digest = hashlib.sha256((password_hash or b"") + password).digest()
        if password_hash and self._verified_digests.get(password_hash) == digest:
            return True
        # Run bcrypt for an unknown user too, so that response times do not reveal which user names exist.
        is_match = await asyncio.get_running_loop().run_in_executor(
            self._bcrypt_executor, bcrypt.checkpw, password, password_hash or next(iter(config.users.values()))
        )
        if password_hash and is_match:
            self._verified_digests[password_hash] = digest
        return bool(password_hash and is_match)
