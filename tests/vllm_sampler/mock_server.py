"""The part of `vllm serve` that the sampler uses, on loopback, with replies that a test can script."""

import json
import threading
from collections import defaultdict, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from safetensors.torch import load_file

HANG_UP = "hang up"
STALL = "stall"


class MockServer(ThreadingHTTPServer):
    """Completion i of a prompt repeats the prompt's last id plus i, up to `max_tokens`.

    Attributes:
        script: By path, replies to give before the normal one: (status, body), HANG_UP or STALL.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = defaultdict(deque)
        self.calls = []
        self.model_config = {"logprobs_mode": "processed_logprobs", "max_model_len": 16}
        self.transfer_config = None
        self.workers = 1
        self.weights = None
        self.version = "default"
        self.stopped = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()

    def bodies(self, path):
        return [body for called, body in self.calls if called == path]

    def answer(self, path, body):
        match path:
            case "/server_info":
                return {
                    "vllm_config": {"model_config": self.model_config, "weight_transfer_config": self.transfer_config}
                }
            case "/v1/completions":
                answers = [[body["prompt"][-1] + index] * body["max_tokens"] for index in range(body["n"])]
                return {"choices": [choice(ids, index=index) for index, ids in enumerate(answers)][::-1]}
            case "/collective_rpc":
                files = Path(body["kwargs"]["weights_path"]).glob("*.safetensors")
                self.weights = {name: value for file in files for name, value in load_file(file).items()}
            case "/update_weight_version":
                self.version = body["new_version"]
            case "/weight_info":
                return {"weight_version": self.version}
            case "/get_world_size":
                return {"world_size": self.workers}
        return {"success": True}


def choice(ids, logprobs=None, index=0):
    logprobs = [-0.25 * token for token in ids] if logprobs is None else logprobs
    return {"index": index, "token_ids": ids, "logprobs": {"token_logprobs": logprobs}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        path = self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.calls.append((path, body))
        script = self.server.script[path]
        reply = script.popleft() if script else (200, self.server.answer(path, body))
        if reply == STALL:
            self.server.stopped.wait()
        if reply in (STALL, HANG_UP):
            return
        status, content = reply
        self.send_response(status)
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass
