"""The files in deploy/, with the real nginx."""

import shutil
import socket
import ssl
import subprocess
from contextlib import suppress

import httpx
import openai
import pytest

from tests.server.client import image, picture, question
from tests.server.command import command_serving, entries
from tests.support.installs import CHECKOUT
from tests.support.server import save_certificate, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not installed"),
]


def test_the_recipe_passes_streams_and_large_bodies_under_its_prefix(tiny_smolvlm, tmp_path):
    save_certificate(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = "--config", CHECKOUT / "deploy/foveal.yaml", "--api-key", "key", "--served-model-name", "owl"
    with command_serving(tiny_smolvlm, *flags) as (command, direct):
        site = (CHECKOUT / "deploy/nginx.conf").read_text().replace("listen 443", f"listen {address}")
        site = site.replace("/etc/ssl/foveal", str(tmp_path)).replace(":8000", f":{direct.base_url.port}")
        folders = "".join(
            f"{kind}_temp_path {tmp_path};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        main = "daemon off; master_process off; pid pid; events {}"
        whole = f"{main} http {{ access_log off; {folders}\n{site} }}"
        (tmp_path / "nginx.conf").write_text(whole)
        trust, base = ssl.create_default_context(cafile=tmp_path / "cert.pem"), f"https://{address}/foveal"
        proxy = subprocess.Popen(["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"])
        try:
            with httpx.Client(verify=trust, follow_redirects=True, timeout=60) as client:

                def is_up():
                    with suppress(httpx.ConnectError):
                        return client.get(f"{base}/health").is_success

                wait_until(is_up)
                assert "<title>" in client.get(base).text
                assert [client.get(base + path).status_code for path in ("/metrics", "/v1/models")] == [
                    404,
                    401,
                ]
                official = openai.OpenAI(base_url=f"{base}/v1", api_key="key", http_client=client)
                body = question(image(picture(0, 900, 900), detail="low"))  # over nginx's default of 1 MB
                options = {"extra_body": body, "extra_headers": {"X-Request-Id": "through"}}
                chunks = list(
                    official.chat.completions.create(model="owl", messages=[], stream=True, **options)
                )
        finally:
            proxy.terminate()
            proxy.wait()
        assert chunks[-1].choices[0].finish_reason == "length"
        assert [entry["status"] for entry in entries(command.lines) if entry["id"] == "through"] == ["200"]
