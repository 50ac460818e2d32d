"""What the cluster file may say about TLS."""

import pytest

from cluster.config.loader import load_config
from cluster.config.vllm_import import import_cluster_file
from cluster.planning.tls import certificate_warnings, require_usable_certificate, router_url
from engine.errors import ConfigError
from router.config import RouterConfig
from tests.support.certificates import write_certificate


def load(folder, router, *overrides):
    (path := folder / "c.yaml").write_text(f"model: org/m\nrouter: {{{router}}}")
    require_usable_certificate(router := load_config(str(path), overrides).router)
    return router


@pytest.mark.parametrize(
    ("certfile", "keyfile", "message"),
    [
        ("absent.pem", "key.pem", "ssl_certfile: cannot read .*absent.pem"),
        ("cert.pem", "old", r"ssl_keyfile: cannot read .*old \(Is a directory"),
        ("key.pem", "cert.pem", "key.pem holds no PEM certificate"),
        ("cert.pem", "", "cert.pem holds no PEM private key. Name"),
        ("", "key.pem", "Add router.ssl_certfile"),
        ("cert.pem", "old/key.pem", "is not the key of the first certificate"),
        ("cert.pem", "cut.pem", "OpenSSL cannot use"),
        ("old/cert.pem", "old/key.pem", "valid only from .* Renew it"),
        ("locked/cert.pem", "locked/key.pem", "has a passphrase"),
    ],
)
def test_a_bad_pair_of_files_is_refused(tmp_path, certfile, keyfile, message):
    write_certificate(tmp_path)
    write_certificate(tmp_path / "old", days=-1)
    write_certificate(tmp_path / "locked", passphrase=b"sesame")
    (tmp_path / "cut.pem").write_text((tmp_path / "key.pem").read_text()[:99])
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, f"ssl_certfile: {certfile} , ssl_keyfile: {keyfile} ")


def test_a_path_starts_where_it_was_written_and_stays_a_link(tmp_path, monkeypatch):
    for folder in (tmp_path, tmp_path / "here"):
        write_certificate(folder)
        both = b"".join((folder / name).read_bytes() for name in ("key.pem", "cert.pem"))
        (folder / "both.pem").write_bytes(both)
        (folder / "link.pem").symlink_to("both.pem")
    monkeypatch.chdir(tmp_path / "here")
    for override, path in (("router.port=1", ""), ("router.ssl-certfile=link.pem", "here")):
        router = load(tmp_path, "ssl_certfile: link.pem", override)
        assert router.ssl_certfile == str(tmp_path / path / "link.pem")


@pytest.mark.parametrize(
    ("names", "days", "host", "warnings"),
    [
        (["localhost", "127.0.0.1"], 90, "127.0.0.1", []),
        (["localhost"], 5, "localhost", ["expires on"]),
        (["llm.example"], 90, "127.0.0.1", ["is for llm.example"]),
    ],
)
def test_the_url_has_a_name_of_the_certificate_or_a_warning(tmp_path, names, days, host, warnings):
    router = RouterConfig(host="0.0.0.0", **write_certificate(tmp_path, names, days))
    assert router_url(router) == f"https://{host}:8000"
    for part, warning in zip(warnings, certificate_warnings(router), strict=True):
        assert part in warning


def test_vllms_flags_are_imported_or_the_router_stays_on_loopback(tmp_path):
    script, flags = tmp_path / "serve.sh", "--host 0.0.0.0 --enable-ssl-refresh --ssl-keyfile /k"
    script.write_text(f"vllm serve org/m {flags} --ssl-certfile /c")
    text, left_out = import_cluster_file(script, None)
    (file := tmp_path / "c.yaml").write_text(text)
    router = load_config(str(file)).router
    assert (router.ssl_certfile, router.ssl_keyfile, left_out) == ("/c", "/k", [])
    script.write_text(f"vllm serve org/m {flags} --ssl-certfile $CERT --ssl-cert-reqs 2")
    text, left_out = import_cluster_file(script, None)
    assert "0.0.0.0" not in text and len(left_out) == 3
