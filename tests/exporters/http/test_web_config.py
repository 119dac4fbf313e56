import pytest

from proftail.exporters.http.web_config import WebConfigError, WebConfigFile, load_web_config
from tests.support.certificates import CertificateAuthority, hash_password

TLS = "tls_server_config:\n  cert_file: server.crt\n  key_file: server.key\n"
VERIFY = f"{TLS}  client_auth_type: RequireAndVerifyClientCert\n"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    authority = CertificateAuthority(tmp_path_factory.mktemp("web"))
    authority.issue_certificate("server")
    return authority.directory / "web.yml"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("basic_auth_user: {}", "unknown field `basic_auth_user`"),
        ("rate_limit: {burst: 1}", "unknown field `rate_limit`"),
        (f"{TLS}  curve_preferences: [X25519]", "unknown field `curve_preferences`"),
        (f"{TLS}  cipher_suites: [TLS_RSA_WITH_RC4_128_SHA]", "RC4_128_SHA is not supported"),
        (f"{TLS}  key: s3cret", "key and key_file are mutually exclusive"),
        ("tls_server_config: {cert: a, key: s3cret}", "a PEM certificate and its matching key"),
        (f"{TLS}  min_version: TLS10", "'TLS10' - at `$.tls_server_config.min_version`"),
        (f"{TLS}  min_version: TLS13\n  max_version: TLS12", "min_version=TLS13 exceeds max_version=TLS12"),
        (f"{TLS}  client_auth_type: RequireAnyClientCert", "'RequireAnyClientCert' - at"),
        (f"{TLS}  client_ca_file: ca.crt", "client_ca_file requires a verifying client_auth_type"),
        (f"{TLS}  client_allowed_sans: [a]", "requires client_auth_type=RequireAndVerifyClientCert"),
        (VERIFY, "RequireAndVerifyClientCert requires client_ca_file"),
        (f"{VERIFY}  client_ca_file: ca.key", "client_ca_file contains no PEM certificate"),
        (TLS.replace("server.key", "ca.key"), "a PEM certificate and its matching key"),
        (TLS.replace("server.key", "gone.key"), "gone.key: No such file"),
        ("tls_server_config: {cert_file: server.crt}", "requires both cert_file and key_file"),
        ("tls_server_config: {cert_file: , key_file: }", "requires both cert_file and key_file"),
        ("http_server_config: {headers: {Server: x}}", "'Server' - at `key` in `$.http_server_config.headers`"),
        ("basic_auth_users: {ann: s3cret}", "basic_auth_users.ann is not a bcrypt hash"),
        ("basic_auth_users:\n\tann: s3cret", "not valid YAML at line 2"),
        ("- s3cret", "Expected `object`, got `array`"),
        ("basic_auth_users:\n  ann:s3cret", "got `str` - at `$.basic_auth_users`"),
        ("basic_auth_users:\n  ann:", "got `null` - at `$.basic_auth_users"),
    ],
)
def test_an_unsupported_or_invalid_key_is_named_in_the_error(file, text, message):
    file.write_text(text)
    with pytest.raises(WebConfigError) as error:
        load_web_config(file)
    assert message in str(error.value)
    assert "s3cret" not in str(error.value)


def test_an_empty_configuration_enables_no_authentication(file):
    file.write_text("# Later.\nbasic_auth_users:\ntls_server_config: null\n")
    config = load_web_config(file)
    assert (config.tls, config.users) == (None, {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_user_names_stay_text(file, encoding):
    file.write_text(f"basic_auth_users:\r\n  no: {hash_password('a')}\r\n  007: {hash_password('b')}", encoding)
    assert list(load_web_config(file).users) == ["no", "007"]


@pytest.mark.parametrize("damage", ["", "basic_auth_users: [", None])
def test_a_corrupt_file_never_disables_authentication(file, damage):
    file.write_text(f"basic_auth_users: {{ann: {hash_password('a')}}}")
    errors = []
    watched = WebConfigFile(file, errors.append)
    file.unlink() if damage is None else file.write_text(damage)
    assert [list(watched.get_config().users) for _ in range(2)] == [["ann"], ["ann"]]
    assert len(errors) == 1
    file.write_text(f"basic_auth_users: {{bob: {hash_password('b')}}}")
    assert list(watched.get_config().users) == ["bob"]


def test_cipher_suites_use_their_iana_names(file):
    suites = {
        "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256": 0xC02F,
        "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384": 0xC02C,
        "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256": 0xCCA9,
        "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA256": 0xC027,
    }
    file.write_text(f"{TLS}  cipher_suites: [TLS_AES_128_GCM_SHA256, {', '.join(suites)}]")
    offered = [c["id"] & 0xFFFF for c in load_web_config(file).tls.get_ciphers() if c["protocol"] != "TLSv1.3"]
    assert offered == list(suites.values())
