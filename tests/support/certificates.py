"""A temporary certificate authority and basic auth helpers."""

import base64
import ssl
import subprocess

import bcrypt

from tests.support.requirements import require_program


class CertificateAuthority:
    def __init__(self, directory, name="ca"):
        self.directory = directory
        self.certificate, self.key = self._create_certificate(name)

    def issue_certificate(self, name, san="IP:127.0.0.1"):
        """Create a signed certificate and return the paths of it and its key."""
        return self._create_certificate(
            name,
            *("-CA", self.certificate, "-CAkey", self.key),
            *("-addext", f"subjectAltName={san}", "-addext", "basicConstraints=CA:FALSE"),
        )

    def create_client_context(self, *identity):
        """Return a client context that trusts this authority and presents `identity`, a certificate and key."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self.certificate)
        if identity:
            context.load_cert_chain(*identity)
        return context

    def _create_certificate(self, name, *signing_arguments):
        files = self.directory / f"{name}.crt", self.directory / f"{name}.key"
        request_arguments = "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        command = [require_program("openssl"), *request_arguments.split(), "-subj", f"/CN={name}", *signing_arguments]
        subprocess.run([*command, "-out", files[0], "-keyout", files[1]], check=True, capture_output=True)
        return files


def hash_password(password):
    """Return the bcrypt hash of `password`, with the prefix that `htpasswd -B` writes."""
    return bcrypt.hashpw(password.encode(), bcrypt.gensalt(4)).decode().replace("$2b$", "$2y$")


def build_basic_auth_headers(user, password):
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}
