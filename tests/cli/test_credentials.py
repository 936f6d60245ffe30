import json
from pathlib import Path

import tomli_w
from PIL import Image

from tests.cli.files import save_colours
from tests.secured import PASSWORDS, SecuredMosquitto, daemon_with, wait_ready


def test_commands_use_the_configs_tls_and_password(run, tmp_path):
    def table(user):
        (tmp_path / user).write_text(PASSWORDS[user])
        files = {"password_file": tmp_path / user, "ca_file": broker.certs / "ca.pem"}
        return {"url": broker.tls_url, "username": user, **{k: str(v) for k, v in files.items()}}

    model = str(save_colours(tmp_path / "c.onnx", (1, 3, 8, 8)))
    workloads = {"colours": {"model": model, "image": {"scale": 1}}}
    Image.new("RGB", (8, 8), (1, 2, 3)).save("photo.png")
    with SecuredMosquitto(tmp_path) as broker, daemon_with(table("schedd"), workloads) as daemon:
        wait_ready(daemon)
        afar = {"node": daemon.node, "broker": table("planner"), "socket": {"path": "none"}}
        Path("laptop.toml").write_text(tomli_w.dumps(afar))
        assert "[[1., 2., 3.]]" in run("submit", "colours", "photo.png", "-c", "laptop.toml").out
        assert "is ready" in run("top", "laptop.toml", "--once", "--interval", 0.1).out
        done = run("doctor", daemon.config_path, "--json")
        verdicts = {each["check"]: each["verdict"] for each in json.loads(done.out)}
        assert (verdicts["broker"], verdicts["Nagle"]) == ("ok", "ok")

        Path("planner").write_text("not the password")
        done = run("top", "laptop.toml", "--once")
        assert done.code == 1 and "authorized" in done.err and "not the password" not in done.err
