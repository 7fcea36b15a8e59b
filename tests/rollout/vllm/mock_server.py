"""The part of `vllm serve` that the sampler uses, on loopback, with replies that a test can script."""

import json
import math
import queue
import select
import sys
import threading
from collections import defaultdict, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import load_file

HANG_UP = "hang up"
STALL = "stall"
# The wheel that each release installs.
NCCL = {"0.32": "2.29.7", "0.36": "2.30.7"}


class Refusal(Exception):
    """What a real server answers with an error, or by hanging."""


class MockServer(ThreadingHTTPServer):
    """Completion i of a prompt repeats the prompt's last id plus i, up to `max_tokens`.

    Attributes:
        script: By path, replies to give before the normal one: (status, body), HANG_UP or STALL.
        broadcasts: The bytes of each NCCL broadcast that the server has yet to receive.
        aborted: The bodies of stalled requests whose client has closed the connection.
    """

    request_queue_size = 256

    def __init__(self, release="0.36"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.release = release
        self.broadcasts = queue.SimpleQueue()
        self.paused = False
        self.script = defaultdict(deque)
        self.calls = []
        self.aborted = queue.SimpleQueue()
        self.model_config = {"logprobs_mode": "processed_logprobs", "max_model_len": 16}
        self.transfer_config = self.init_info = None
        self.aux_output_config = {"enable_return_routed_experts": False}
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

    def reply(self, path, body):
        try:
            return self.script[path].popleft() if self.script[path] else (200, self.answer(path, body))
        except Refusal as refusal:
            return 500, str(refusal)

    def handle_error(self, request, client_address):
        """A client may hang up on a request that it has given up."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def answer(self, path, body):
        match path:
            case "/server_info":
                return {
                    "vllm_config": {
                        "model_config": self.model_config,
                        "weight_transfer_config": self.transfer_config,
                        "aux_output_config": self.aux_output_config,
                    },
                    "vllm_env": {},
                    "system_env": {"pip_packages": f"numpy==2.3.0\nnvidia-nccl-cu13=={NCCL[self.release]}"},
                }
            case "/pause" | "/resume":
                self.paused = path == "/pause"
            case "/v1/completions" if self.paused:
                raise Refusal("the engine is paused")
            case "/collective_rpc" | "/start_weight_update" if self.release == "0.36" and not self.paused:
                raise Refusal("the KV cache leaves no room for a weight update")
            case "/init_weight_transfer_engine":
                self.init_info = body["init_info"]
            case "/start_weight_update" if not self.init_info:
                raise Refusal("the server is in no NCCL group")
            case "/start_weight_update":
                self.weights = {}
            case "/update_weights":
                self.weights |= self._receive(**body["update_info"])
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

    def _receive(self, names, dtype_names, shapes):
        dtypes = [getattr(torch, name) for name in dtype_names]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
        assert self.init_info["packed"]
        starts, chunks = LAYOUTS[self.release](sizes, self.init_info["packed_buffer_size_bytes"])
        received = bytearray()
        for first, size in chunks:
            sent = self.broadcasts.get(timeout=10)
            if len(sent) != size:
                raise Refusal(f"waited for a broadcast of {size} bytes, and one of {len(sent)} came")
            received = received.ljust(first) + sent
        return {
            name: torch.frombuffer(received[start : start + size], dtype=dtype).view(shape)
            for name, dtype, shape, start, size in zip(names, dtypes, shapes, starts, sizes, strict=True)
        }


def _layout_032(sizes, buffer_size):
    """Where each tensor starts, and each broadcast's start and size: a cut follows the tensor that overflows."""
    starts, chunks, first, end = [], [], 0, 0
    for index, size in enumerate(sizes, 1):
        starts.append(end)
        end += size
        if end - first > buffer_size or index == len(sizes):
            chunks.append((first, end - first))
            first = end
    return starts, chunks


def _layout_036(sizes, buffer_size):
    """Tensors start at multiples of 16, and cuts go through them. No broadcast ends in padding."""
    starts, ends, capacity = [], [0], buffer_size // 16 * 16
    for size in sizes:
        starts.append(-(-ends[-1] // 16) * 16)
        ends.append(starts[-1] + size)
    spans = list(zip(starts, ends[1:], strict=True))
    return starts, [
        (first, max(min(end, first + capacity) for start, end in spans if start < first + capacity) - first)
        for first in range(0, ends[-1], capacity)
    ]


LAYOUTS = {"0.32": _layout_032, "0.36": _layout_036}


def choice(ids, logprobs=None, index=0):
    logprobs = [-0.25 * token for token in ids] if logprobs is None else logprobs
    return {"index": index, "token_ids": ids, "logprobs": {"token_logprobs": logprobs}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        path = self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.calls.append((path, body))
        reply = self.server.reply(path, body)
        while reply == STALL and not self.server.stopped.is_set():
            if select.select([self.connection], [], [], 0.05)[0]:
                self.server.aborted.put(body)
                break
        if reply in (STALL, HANG_UP):
            return
        status, content = reply
        self.send_response(status)
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass
