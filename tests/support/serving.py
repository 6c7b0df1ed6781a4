"""Starts a real vLLM server on 127.0.0.1."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import launch
import requests

SWITCHES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
PROCESSED = ["--logprobs-mode", "processed_logprobs"]


class Served:
    def __init__(self, folder, log, flags, switches):
        port = launch.free_port()
        self.url, self.log, self.switches = f"http://127.0.0.1:{port}", log, switches
        self.words = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", folder, *flags]
        self.words += f"--host 127.0.0.1 --port {port} --generation-config vllm --dtype float32 --enforce-eager".split()
        self.words += f"--kv-cache-memory-bytes {64 << 20} --max-model-len 512".split()
        # The CPU build dies if it cuts a seeded request's prompt in two. With room for its whole cache, it never does.
        self.words += ["--max-num-batched-tokens", "32768"]

    def start(self):
        environment = os.environ | self.switches | {"PYTHONPATH": str(launch.SUPPORT)}
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.words, stdout=log, stderr=log, env=environment, start_new_session=True)

    def wait(self):
        for _ in range(600):
            assert self.process.poll() is None, self.log.read_text()[-5000:]
            with suppress(requests.ConnectionError):
                return requests.get(f"{self.url}/health", timeout=30)
            time.sleep(0.5)
        raise TimeoutError(self.log.read_text()[-5000:])

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextmanager
def serve(folder, log, *flags, switches=SWITCHES):
    server = Served(folder, log, flags, switches)
    server.start()
    try:
        server.wait()
        yield server
    finally:
        server.kill()
