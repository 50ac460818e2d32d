"""Reads the router's certificate and private key, and reads them again when they are renewed."""

import datetime
import hashlib
import logging
import os
import ssl
from typing import NamedTuple, NoReturn

from engine.errors import ConfigError

log = logging.getLogger(__name__)

_MAX_FILE_BYTES = 1 << 20


class Certificate(NamedTuple):
    names: tuple[str, ...]  # These are the host names and IP addresses that it is valid for.
    valid_from: datetime.datetime
    valid_until: datetime.datetime
    is_self_signed: bool
    sha256: bytes


def read_certificate(certfile: str) -> Certificate:
    """Returns the first certificate of the file, which is the server's own."""
    # A cluster without TLS is spared this import.
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    try:
        own = x509.load_pem_x509_certificates(_read("ssl_certfile", certfile))[0]
        extensions = [extension.value for extension in own.extensions]
    except ValueError:
        raise ConfigError(f"router.ssl_certfile: {certfile} holds no PEM certificate") from None
    names = [
        str(name.value)
        for extension in extensions
        if isinstance(extension, x509.SubjectAlternativeName)
        for name in extension
        if isinstance(name, x509.DNSName | x509.IPAddress)
    ]
    common_names = own.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return Certificate(
        names=tuple(names or (str(name.value) for name in common_names)),
        valid_from=own.not_valid_before_utc,
        valid_until=own.not_valid_after_utc,
        is_self_signed=own.issuer == own.subject,
        sha256=hashlib.sha256(own.public_bytes(Encoding.DER)).digest(),
    )


class ServerTls:
    """Each handshake gets the files as they are then, or the last pair that could be loaded."""

    def __init__(self, certfile: str, keyfile: str | None) -> None:
        self._certfile, self._keyfile = certfile, keyfile
        self._version = self._file_version()
        self._context, self._certificate = self._load()

    def context(self) -> ssl.SSLContext:
        self._refresh()
        return self._context

    def certificate(self) -> Certificate:
        self._refresh()
        return self._certificate

    def _refresh(self) -> None:
        if (version := self._file_version()) == self._version:
            return
        self._version = version
        try:
            self._context, self._certificate = self._load()
        except ConfigError as error:
            log.warning("the old certificate stays in use: %s", error)
        else:
            log.info("the new certificate is valid until %s", self._certificate.valid_until)

    def _file_version(self) -> list[tuple[int, int, int]]:
        try:
            files = [os.stat(path) for path in (self._certfile, self._keyfile) if path]
        except OSError:
            return []
        return [(file.st_ino, file.st_size, file.st_ctime_ns) for file in files]

    def _load(self) -> tuple[ssl.SSLContext, Certificate]:
        certfile, keyfile = self._certfile, self._keyfile or self._certfile
        certificate = read_certificate(certfile)
        if b"PRIVATE KEY-----" not in _read("ssl_keyfile", keyfile):
            advice = "" if self._keyfile else ". Name the key's own file here"
            raise ConfigError(f"router.ssl_keyfile: {keyfile} holds no PEM private key{advice}")

        def refuse_passphrase() -> NoReturn:  # OpenSSL would ask for it on the terminal.
            advice = "Remove it with `openssl pkey -in OLD -out NEW`"
            raise ConfigError(f"router.ssl_keyfile: {keyfile} has a passphrase. {advice}")

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_RENEGOTIATION
        try:
            context.load_cert_chain(certfile, keyfile, refuse_passphrase)
        except OSError as error:
            reason = getattr(error, "reason", None)
            if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                problem = f"{keyfile} is not the key of the first certificate in {certfile}"
            else:
                problem = f"OpenSSL cannot use {keyfile} with {certfile} ({reason or 'damaged'})"
            raise ConfigError(f"router.ssl_keyfile: {problem}") from None
        return context, certificate


def _read(key: str, path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise ConfigError(f"router.{key}: cannot read {path} ({error.strerror})") from None
