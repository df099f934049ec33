"""A download goes by the user's pip settings. Every server here is the test's own, on loopback."""

import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from datetime import datetime, timedelta, timezone

import pytest
from unearth import PackageFinder

from fi_compat.cli.sources.pip_settings import Settings
from tests.cli.local_index import (
    SECRET,
    WHEEL,
    Handler,
    as_the_only_index,
    assert_refused,
    assert_served,
    report,
    serving,
    wheel,
)


@pytest.fixture
def index(monkeypatch, tmp_path):
    with as_the_only_index(monkeypatch, tmp_path) as server:
        yield server


@pytest.fixture
def dead():
    """A host and port where nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def setenv(index, monkeypatch):
    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_all


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


# Where settings come from


@pytest.fixture
def pip_conf(index, monkeypatch, tmp_path, dead):
    """Write a pip.conf. The machine's own is read too, so one after it blanks what that may set."""
    names = ("extra-index-url", "find-links", "proxy", "no-index")
    blanks = "".join(f"{name} =\n" for name in names)
    write(tmp_path / ".pip/pip.conf", f"[global]\nindex-url = http://{dead}\n{blanks}")
    monkeypatch.delenv("PIP_CONFIG_FILE")
    monkeypatch.delenv("PIP_INDEX_URL")
    return lambda text, path=".config/pip/pip.conf": write(tmp_path / path, text)


@pytest.mark.parametrize(
    "text",
    [
        "[global]\nindex_url = {live}",
        "[global]\npypi-url = {live}",
        "[download]\nindex-url = {live}\n[global]\nindex-url = {dead}",
        "[global]\nindex-url = {live}\n[download]\nindex-url =\n[install]\nindex-url = {dead}",
        "[global]\nextra-index-url =\n  {dead}\n  {live}",
        "[global]\nindex-url = {live}/100%25\nquiet = 1\nuser = true\nisolated = true",
    ],
)
def test_the_user_s_file_is_read_as_pip_download_reads_it(index, cli, pip_conf, dead, text):
    pip_conf(text.format(live=f"http://{index.host}", dead=f"http://{dead}"))
    assert_served(report(cli))


def test_a_variable_comes_before_a_file(index, cli, pip_conf, setenv, dead):
    pip_conf(f"[download]\nindex-url = http://{dead}")
    setenv(PIP_INDEX_URL=f"http://{index.host}")
    assert_served(report(cli))


def test_the_named_file_comes_before_the_machine_s(index, cli, pip_conf, setenv, dead, tmp_path):
    pip_conf(f"[global]\nindex-url = http://{dead}", "z/pip/pip.conf")
    named = pip_conf(
        f"[global]\nindex-url = http://{index.host}\nextra-index-url =\nfind-links =", "a.conf"
    )
    setenv(XDG_CONFIG_DIRS=tmp_path / "z", PIP_CONFIG_FILE=named)
    assert_served(report(cli))


def test_the_environment_s_file_comes_before_the_user_s(
    index, cli, pip_conf, setenv, monkeypatch, tmp_path
):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip_conf(f"[global]\nindex-url = http://{index.host}", "venv/pip.conf")
    setenv(PYTHONPATH=os.pathsep.join(sys.path))
    monkeypatch.setattr(sys, "executable", str(venv / "bin/python"))
    assert_served(report(cli))


def test_no_file_is_read_when_the_null_device_is_named(index, cli, setenv, tmp_path):
    write(tmp_path / "z/pip/pip.conf", "[global]\nno-index = true")
    setenv(XDG_CONFIG_DIRS=tmp_path / "z")
    assert_served(report(cli))


@pytest.mark.parametrize(
    "text",
    [
        f"index-url = http://user:{SECRET}@127.0.0.1",
        "[global]\nno-index = perhaps",
        "[download]\ntimeout = soon",
    ],
)
def test_a_file_that_pip_rejects(cli, pip_conf, text):
    pip_conf(text)
    assert_refused(report(cli), "see `pip config debug`")


@pytest.mark.parametrize(
    ("name", "value"),
    [("PIP_RETRIES", "many"), ("PIP_UPLOADED_PRIOR_TO", "May"), ("PIP_TRUSTED_HOST", "a:port")],
)
def test_a_wrong_value_is_named(cli, setenv, name, value):
    setenv(**{name: value})
    assert_refused(report(cli), repr(value))


def test_nothing_in_the_working_folder_is_run(index, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "here/pip.py", "raise SystemExit(1)").parent)
    assert_served(report(cli))


# Where releases are looked for


def test_the_default_index_is_the_public_one(index, monkeypatch):
    monkeypatch.delenv("PIP_INDEX_URL")
    assert Settings().indexes == [source["url"] for source in PackageFinder().sources]


@pytest.mark.parametrize("spelling", ["{}/wheels", "file://{}/wheels", "~/wheels", "wheels"])
def test_a_folder_of_wheels_serves_when_the_index_is_down(
    cli, setenv, dead, tmp_path, monkeypatch, spelling
):
    write(tmp_path / "wheels" / WHEEL, wheel())
    monkeypatch.chdir(tmp_path)
    setenv(PIP_FIND_LINKS=f"absent {spelling.format(tmp_path)}", PIP_INDEX_URL=f"http://{dead}")
    assert_served(report(cli))


def test_a_folder_of_wheels_comes_before_the_index(index, cli, setenv, tmp_path):
    setenv(PIP_FIND_LINKS=write(tmp_path / "wheels" / WHEEL, wheel()).parent)
    index.send = lambda to, data: to.answer(b"", status=403)
    assert_served(report(cli))


@pytest.mark.parametrize("name", ["", WHEEL])
def test_find_links_names_a_page_or_a_file(index, cli, setenv, name):
    setenv(PIP_NO_INDEX="yes", PIP_FIND_LINKS=f"http://{index.host}/wheels/{name}")
    assert_served(report(cli))


def test_an_index_in_a_folder(cli, setenv, tmp_path):
    write(tmp_path / "simple/flashinfer-python/index.html", f'<a href="../../{WHEEL}">it</a>')
    write(tmp_path / WHEEL, wheel())
    absent = (tmp_path / "absent").as_uri()
    setenv(PIP_INDEX_URL=absent, PIP_EXTRA_INDEX_URL=(tmp_path / "simple").as_uri())
    assert_served(report(cli, "latest"))


def test_an_index_with_an_at_sign_in_its_path(index, cli, setenv):
    setenv(PIP_INDEX_URL=f"http://{index.host}/feed@release/simple")
    assert_served(report(cli))


def test_no_index_rules_out_every_index(index, cli, setenv):
    setenv(PIP_NO_INDEX="1", PIP_EXTRA_INDEX_URL=f"http://{index.host}")
    assert_refused(report(cli), "finds no release")
    assert index.requests == []


def test_the_latest_is_unknown_while_one_index_is_down(index, cli, setenv, dead):
    setenv(PIP_EXTRA_INDEX_URL=f"http://user:{SECRET}@{dead}/{SECRET}")
    assert_refused(report(cli, "latest"), f"({dead}: no connection)")
    assert_served(report(cli))


def test_an_index_without_the_project_is_no_failure(cli, setenv):
    with serving() as other:
        other.send_listing = lambda to: to.answer(b"", status=404)
        setenv(PIP_EXTRA_INDEX_URL=f"http://{other.host}")
        assert_served(report(cli, "latest"))


@pytest.mark.parametrize("cutoff", ["P7D", "{:%Y-%m-%d}", "{:%Y-%m-%dT%H:%M:%SZ}"])
def test_a_release_uploaded_after_the_cutoff_is_not_seen(index, cli, setenv, cutoff):
    now, newer = datetime.now(timezone.utc), WHEEL.replace("0.6.3", "0.6.6")
    index.files[newer] = b""
    uploads = {WHEEL: now - timedelta(30), newer: now}
    facts = {name: {"upload-time": f"{at:%Y-%m-%dT%H:%M:%SZ}"} for name, at in uploads.items()}
    index.send_listing = lambda to: to.list_as_json(facts)
    setenv(PIP_UPLOADED_PRIOR_TO=cutoff.format(now - timedelta(7)))
    assert_served(report(cli, "latest"))


def test_the_cutoff_does_not_apply_to_a_folder(cli, setenv, tmp_path):
    folder = write(tmp_path / "wheels" / WHEEL, wheel()).parent
    setenv(PIP_UPLOADED_PRIOR_TO="P7D", PIP_NO_INDEX="1", PIP_FIND_LINKS=folder)
    assert_served(report(cli))


# Credentials


@pytest.mark.parametrize(
    ("written", "login"),
    [(SECRET, f"{SECRET}:"), (f"me%40work:{SECRET}%2F", f"me@work:{SECRET}/")],
)
def test_credentials_in_the_address(index, cli, setenv, written, login):
    index.login = login
    setenv(PIP_INDEX_URL=f"http://{written}@{index.host}")
    assert_served(report(cli))


@pytest.mark.parametrize("redirected", [False, True])
def test_credentials_in_netrc(index, cli, setenv, tmp_path, redirected):
    index.login = f"user:{SECRET}"
    write(tmp_path / ".netrc", f"machine 127.0.0.1 login user password {SECRET}").chmod(0o644)
    with serving() as front:
        moved = {"Location": f"http://{index.host}/"}
        front.send_listing = lambda to: to.answer(b"", status=302, headers=moved)
        setenv(PIP_INDEX_URL=f"http://{(front if redirected else index).host}")
        assert_served(report(cli))


def test_credentials_do_not_follow_a_redirect_to_another_server(index, cli):
    with serving() as store:
        index.login = store.login = f"user:{SECRET}"
        moved = {"Location": f"http://{store.host}/{WHEEL}"}
        index.send = lambda to, data: to.answer(b"", status=302, headers=moved)
        assert_refused(report(cli), "asks for credentials")
        store.login = None
        assert_served(report(cli))


def test_credentials_in_a_keyring(index, cli, setenv, tmp_path, monkeypatch):
    index.login = f"user:{SECRET}"
    # A stand-in for the keyring package, which a new process and this one both find first.
    module = write(
        tmp_path / "modules/keyring.py",
        f"def get_password(service, name): return {SECRET!r} if name == 'user' else None",
    )
    monkeypatch.syspath_prepend(module.parent)
    monkeypatch.setitem(sys.modules, "keyring", None)
    del sys.modules["keyring"]
    setenv(PYTHONPATH=module.parent, PIP_INDEX_URL=f"http://user@{index.host}")
    setenv(PIP_KEYRING_PROVIDER="disabled")
    assert_refused(report(cli), "HTTP 401")
    setenv(PIP_KEYRING_PROVIDER="auto")
    assert_served(report(cli))


@pytest.mark.parametrize("written", ["", f"user:{SECRET}@"])
def test_missing_or_wrong_credentials_are_not_asked_for(index, cli, setenv, written):
    index.login = "user:another"
    setenv(PIP_INDEX_URL=f"http://{written}{index.host}")
    assert_refused(report(cli), f"({index.host}: it asks for credentials")


# Certificates


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A self-signed certificate for loopback and its key in one file, alone in a hashed folder."""
    path = tmp_path_factory.mktemp("certificates") / "both.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout - -subj /CN=tests -addext"
    path.write_bytes(subprocess.check_output([*request.split(), "subjectAltName=IP:127.0.0.1"]))
    subprocess.run(["openssl", "rehash", path.parent], check=True)
    return path


@pytest.fixture
def tls(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    context.load_verify_locations(certificate)
    return context


@pytest.fixture
def secure(tls, setenv):
    with serving(tls) as server:
        setenv(PIP_INDEX_URL=f"https://{server.host}")
        yield server


@pytest.mark.parametrize("name", ["PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_a_private_authority(secure, cli, setenv, certificate, name):
    assert_refused(report(cli), f"({secure.host}: its certificate was not accepted)")
    setenv(**{name: certificate})
    assert_served(report(cli))


def test_a_folder_of_authorities(secure, cli, setenv, certificate):
    setenv(PIP_CERT=certificate.parent)
    assert_served(report(cli))


def test_the_system_s_authorities(secure, cli, setenv, certificate):
    setenv(SSL_CERT_FILE=certificate)
    assert_served(report(cli))


@pytest.mark.parametrize("with_port", [False, True])
def test_only_a_trusted_host_goes_unchecked(secure, cli, setenv, dead, with_port):
    setenv(PIP_TRUSTED_HOST=dead)
    assert_refused(report(cli), "its certificate was not accepted")
    setenv(PIP_TRUSTED_HOST=f"{dead} {secure.host if with_port else '127.0.0.1'}")
    assert_served(report(cli))


@pytest.mark.parametrize("trusted", [False, True])
def test_a_client_certificate(secure, tls, cli, setenv, certificate, trusted):
    tls.verify_mode = ssl.CERT_REQUIRED
    setenv(**{"PIP_TRUSTED_HOST": secure.host} if trusted else {"PIP_CERT": certificate})
    assert_refused(report(cli), f"cannot be looked up ({secure.host}: ")
    setenv(PIP_CLIENT_CERT=certificate)
    assert_served(report(cli))


@pytest.mark.parametrize("name", ["PIP_CERT", "PIP_CLIENT_CERT"])
def test_a_missing_certificate_is_named_and_spares_a_folder(secure, cli, setenv, tmp_path, name):
    setenv(**{name: "~/absent.pem"})
    assert_refused(report(cli), f"{tmp_path}/absent.pem cannot be loaded: No such file")
    setenv(PIP_FIND_LINKS=write(tmp_path / "wheels" / WHEEL, wheel()).parent)
    assert_served(report(cli))


# Proxies. The server answers whatever is asked of it as a proxy, and passes nothing on.


@pytest.mark.parametrize("name", ["PIP_PROXY", "http_proxy", "ALL_PROXY"])
@pytest.mark.parametrize("scheme", ["http://", ""])
def test_only_the_proxy_can_deliver(index, cli, setenv, dead, name, scheme):
    setenv(PIP_INDEX_URL=f"http://{dead}", **{name: scheme + index.host})
    assert_served(report(cli))


@pytest.mark.parametrize("name", ["PIP_PROXY", "http_proxy"])
def test_plain_http_is_only_for_a_trusted_host(index, cli, setenv, name):
    setenv(PIP_INDEX_URL="http://index.invalid", **{name: f"http://{index.host}"})
    assert_refused(report(cli), "finds no release")
    setenv(PIP_TRUSTED_HOST="index.invalid")
    assert_served(report(cli))


def test_a_certificate_is_checked_through_the_proxy(index, cli, setenv, dead, tls, certificate):
    index.tunnel_tls = tls
    setenv(PIP_INDEX_URL=f"https://{dead}", https_proxy=f"http://{index.host}")
    assert_refused(report(cli), "its certificate was not accepted")
    setenv(PIP_CERT=certificate)
    assert_served(report(cli))


@pytest.mark.parametrize("host", ["index.invalid", "index.invalid:443"])
def test_a_trusted_host_is_reached_through_the_proxy(index, cli, setenv, tls, host):
    index.tunnel_tls = tls
    setenv(PIP_INDEX_URL=f"https://{host}", PIP_TRUSTED_HOST=host, PIP_PROXY=index.host)
    assert_served(report(cli))


def test_pip_s_proxy_comes_before_the_general_one(index, cli, setenv, dead):
    setenv(PIP_INDEX_URL=f"http://{dead}", http_proxy=f"http://{dead}")
    setenv(PIP_PROXY=f"http://{index.host}")
    assert_served(report(cli))


@pytest.mark.parametrize(
    "exemption", [{"no_proxy": "127.0.0.1"}, {"no_proxy": "127.0.0.0/8"}, {"PIP_NO_PROXY_ENV": "1"}]
)
def test_the_proxy_is_passed_by(index, cli, setenv, dead, exemption):
    setenv(http_proxy=f"http://user:{SECRET}@{dead}")
    assert_refused(report(cli), "the proxy cannot be reached")
    setenv(**exemption)
    assert_served(report(cli))


def test_a_socks_proxy_for_other_traffic_does_no_harm(index, cli, setenv, dead):
    setenv(PIP_INDEX_URL=f"http://{dead}", all_proxy=f"socks5://{dead}")
    setenv(http_proxy=f"http://{index.host}")
    assert_served(report(cli))


# Patience


@pytest.mark.parametrize("name", ["PIP_TIMEOUT", "PIP_DEFAULT_TIMEOUT"])
def test_a_silent_index_times_out(index, cli, setenv, name):
    finished = threading.Event()
    index.send_listing = lambda to: finished.wait(10)
    setenv(**{name: "0.2"})
    result = report(cli)
    finished.set()
    assert_refused(result, f"({index.host}: it timed out)")


def failing(*failures):
    """Answer with each failure in turn, and then with the listing."""
    answers = iter(failures)
    return lambda to: next(answers, Handler.list_as_html)(to)


def unavailable(to):
    to.answer(b"", status=503)


def hang_up(to):
    pass


def test_retries_are_as_many_as_set(index, cli, setenv):
    index.send_listing = failing(hang_up, unavailable)
    setenv(PIP_RETRIES=1)
    assert_refused(report(cli), f"({index.host}: it keeps answering with an error")
    index.send_listing = failing(hang_up, unavailable)
    setenv(PIP_RETRIES=2)
    assert_served(report(cli))


def test_an_index_that_says_when_to_come_back(index, cli, setenv):
    times = []

    def busy(to):
        times.append(time.monotonic())
        to.answer(b"", status=429, headers={"Retry-After": "1"})

    index.send_listing = failing(busy, busy)
    setenv(PIP_RETRIES="")
    assert_served(report(cli))
    assert times[1] - times[0] >= 1


def test_a_refusal_is_not_retried(index, cli, setenv):
    index.send_listing = failing(lambda to: to.answer(b"", status=403))
    setenv(PIP_RETRIES=2)
    assert_refused(report(cli), f"({index.host}: HTTP 403)")
