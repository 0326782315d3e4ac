"""Triton's TLS flags, with the certificates that openssl makes."""

import socket
import ssl
import subprocess

import pytest
from tritonclient.grpc import InferenceServerClient
from tritonclient.utils import InferenceServerException

from harness.shielded import Shielded

# Each certificate's issuer, and its extensions. Without any, OpenSSL before 3.2 writes version 1.
ISSUED = {
    "server": ("root", ""),
    "plain": ("root", ""),
    "extended": ("root", "extendedKeyUsage=clientAuth"),
    "stranger": ("impostor", ""),
    "grandchild": ("plain", ""),
}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")

    def openssl(command):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)

    for name in ("root", "impostor"):
        openssl(f"req -x509 -newkey rsa:2048 -nodes -subj /CN=root -keyout {name}.key -out {name}.crt")
    for name, (issuer, extensions) in ISSUED.items():
        subject = "localhost" if name == "server" else name
        (folder / "extensions").write_text(extensions)
        openssl(f"req -newkey rsa:2048 -nodes -subj /CN={subject} -keyout {name}.key -out request")
        signing = f"x509 -req -in request -CA {issuer}.crt -CAkey {issuer}.key -set_serial 1 -out {name}.crt"
        openssl(signing + " -extfile extensions" * bool(extensions))
    return folder


def serve(keys, switch):
    files = {"server-cert": "server.crt", "server-key": "server.key", "root-cert": "root.crt"}
    return Shielded(flags=[switch, *(f"--grpc-{flag}={keys / file}" for flag, file in files.items())])


def gets_in(server, keys, name=None, is_encrypted=True):
    own = {"private_key": keys / f"{name}.key", "certificate_chain": keys / f"{name}.crt"} if name else {}
    address = f"localhost:{server.ports['grpc']}"
    with InferenceServerClient(
        address, ssl=is_encrypted, root_certificates=keys / "root.crt", **own
    ) as client:
        try:
            return client.is_server_live(client_timeout=10)
        except InferenceServerException:
            return False


def test_only_encrypted_calls_get_in(keys):
    with serve(keys, "--grpc-use-ssl=true") as server:
        assert gets_in(server, keys) and not gets_in(server, keys, is_encrypted=False)


def test_only_clients_that_the_root_vouches_for_get_in(keys):
    with serve(keys, "--grpc-use-ssl-mutual=true") as server:
        names = [None, "plain", "extended", "root", "impostor", "stranger", "grandchild"]
        assert [name for name in names if gets_in(server, keys, name)] == ["plain", "extended", "root"]

        context = ssl.create_default_context(cafile=keys / "root.crt")
        context.verify_flags, context.maximum_version = ssl.VERIFY_DEFAULT, ssl.TLSVersion.TLSv1_2
        context.load_cert_chain(keys / "plain.crt", keys / "plain.key")
        connection = socket.create_connection(("127.0.0.1", server.ports["grpc"]))
        with context.wrap_socket(connection, server_hostname="localhost") as older:
            assert older.version() == "TLSv1.2"
