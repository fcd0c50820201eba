"""TLS to MariaDB can be required, and verified."""

from tests.support.clients import generate
from tests.support.services import MariaDB, make_certificate


def refusal(make_server, mysql):
    done = make_server(start=False, mysql=mysql).cli("token", "list", check=False)
    return done.returncode and done.stderr


def test_a_server_without_tls_is_refused_where_it_is_required(make_server, mysql):
    assert not refusal(make_server, mysql)
    assert "SSL is required" in refusal(make_server, mysql | {"tls": "required"})


def test_only_the_right_certificate_is_verified(make_server, engine, tmp_path, cleanup):
    right, wrong = (str(make_certificate(tmp_path / name)) for name in ("right.pem", "wrong.pem"))
    mariadb = MariaDB(tmp_path, f"--ssl-cert={right}", f"--ssl-key={right}")
    cleanup.callback(mariadb.kill)
    mysql = mariadb.start().new_database()
    mariadb.sql("SET GLOBAL require_secure_transport = ON")

    assert not refusal(make_server, mysql | {"tls": "required"})
    for tls in ({"tls": "verified"}, {"tls_ca": wrong}, {"tls_ca": right, "host": "localhost"}):
        assert "CERTIFICATE_VERIFY_FAILED" in refusal(make_server, mysql | tls)
    server = make_server(engine, mysql=mysql | {"tls_ca": right})
    assert generate(server, key=server.add_key()).status == 200
