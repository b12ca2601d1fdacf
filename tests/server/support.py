"""Commands and traffic for a real vLLM server that runs the plug-in."""

import json
import random
import string
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from specflow.engines.endpoint import Endpoint, ServerSettings
from specflow.evaluation.counters import read_counters
from tests.support import Run

TOKEN = "a-token-for-tests"


def use_plugin(monkeypatch, **more):
    for name, value in {"VLLM_PLUGINS": "specflow", "SPECFLOW_TOKEN": TOKEN, **more}.items():
        monkeypatch.setenv(name, str(value))


def command(name, url, *flags):
    return [sys.executable, "-m", "specflow", name, "--url", url, *map(str, flags)]


def _run(*arguments):
    done = subprocess.run(command(*arguments), capture_output=True, text=True, timeout=900)
    print(done.stdout, done.stderr)
    return Run(done.returncode, done.stdout + done.stderr, folder=None)


def swap(url, *flags):
    return _run("swap", url, *flags)


def status(url):
    """`specflow status`, whose exit status has to agree with what it prints."""
    done = _run("status", url, "--json")
    printed = json.loads(done.output)
    assert done.code == (3 if printed["stale"] else 0)
    return printed


def words(seed, count, letters=string.ascii_lowercase):
    """Distinct prompts, which for the tiny target are short."""
    generator = random.Random(seed)
    return ["".join(generator.choices(letters, k=10)) for _ in range(count)]


def ask_all(url, prompts, max_tokens, at_once=32):
    """Send greedy chat requests, and return the replies' token ids."""
    endpoint = Endpoint(ServerSettings(url=url))
    body = {"model": endpoint.model("model", retries=0), "max_tokens": max_tokens}

    def ask(prompt):
        asked = {"messages": [{"role": "user", "content": prompt}], "return_token_ids": True}
        return endpoint.ask("chat/completions", body | asked, retries=0)["choices"][0]["token_ids"]

    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(ask, prompts))


class Traffic:
    """Sends greedy requests, and keeps every reply by its request."""

    def __init__(self, url, requests):
        self.endpoint, self.requests = Endpoint(ServerSettings(url=url)), requests
        self.model = self.endpoint.model("model", retries=0)
        self.replies = [[] for _ in requests]

    def send(self, index):
        request = self.requests[index]
        body = {"model": self.model, "prompt": request.prompt, "temperature": 0}
        body |= {"max_tokens": request.max_new_tokens, "return_token_ids": True}
        answer = self.endpoint.ask("completions", body, retries=0)
        self.replies[index].append(answer["choices"][0]["token_ids"])

    def acceptance_length(self):
        """Send each request once, and read the server's counters."""
        before = read_counters(self.endpoint)
        with ThreadPoolExecutor(len(self.requests)) as pool:
            list(pool.map(self.send, range(len(self.requests))))
        counted = read_counters(self.endpoint).since(before)
        return 1 + counted.accepted / counted.steps

    @contextmanager
    def steady(self):
        """Keep every request in flight. One that fails raises at the end."""
        stop = threading.Event()

        def repeat(index):
            while not stop.is_set():
                self.send(index)

        with ThreadPoolExecutor(len(self.requests)) as pool:
            senders = pool.map(repeat, range(len(self.requests)))
            try:
                yield
            finally:
                stop.set()
            list(senders)
