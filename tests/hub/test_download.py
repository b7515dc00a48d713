"""`get_kernel` fetches the build from a hub on the loopback. LOCAL_KERNELS ignores `version=`."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

REPO_ID, COMMIT = "kernels-community/causal-conv1d", "c" * 40


def pages_after_upload(variant):
    """The uploader names the branch by the version in the variant's metadata."""
    branch = f"v{json.loads((variant / 'metadata.json').read_text())['version']}"
    folder, api = f"build/{variant.name}", f"/api/kernels/{REPO_ID}"
    paths = filter(Path.is_file, variant.rglob("*"))
    files = {f"{folder}/{path.relative_to(variant)}": path.read_bytes() for path in paths}
    tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": ""} for name in files]
    branches = [{"name": branch, "ref": f"refs/heads/{branch}", "targetCommit": COMMIT}]
    answers = {
        "/api/organizations/kernels-community/overview": {"trustedKernelPublisher": True},
        f"{api}/refs": {"branches": branches, "converts": [], "tags": []},
        f"{api}/tree/{COMMIT}": tree,
        f"{api}/tree/{COMMIT}/build": [{"type": "directory", "path": folder, "oid": ""}],
    }
    pages = {f"/kernels/{REPO_ID}/resolve/{COMMIT}/{name}": files[name] for name in files}
    return pages | {path: json.dumps(answer).encode() for path, answer in answers.items()}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        page = self.server.pages.get(path, b"")
        self.send_response(200 if path in self.server.pages else 404)
        if path not in self.server.pages:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(page).hexdigest())
        self.send_header("Content-Length", len(page))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(page)

    do_HEAD = do_GET


def test_version_3_is_fetched_and_runs(kernel, in_new_process, monkeypatch, tmp_path):
    variant = Path(kernel.__path__[0])
    if not variant.name.startswith("torch"):
        pytest.skip("the package under test is no hub variant")
    device, backend = ("cpu", "cpu") if "-cpu-" in variant.name else ("cuda", None)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.pages = pages_after_upload(variant)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        for name in ("LOCAL_KERNELS", "KERNELS_CACHE", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        in_new_process(f"""
            kernel = kernels.get_kernel({REPO_ID!r}, version=3, backend={backend!r})
            assert kernel.__file__.startswith({str(tmp_path)!r})
            assert kernel.backend_for({device!r}) == {kernel.backend_for(device)!r}
            x = torch.ones(1, 1, 2, device={device!r})
            assert kernel.causal_conv1d_fn(x, x[0]).tolist() == [[[1, 2]]]
        """)
        server.shutdown()
