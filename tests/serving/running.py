"""A real server on loopback, in a thread of the test's own process."""

import http.client
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import openai

from lm.inference.loaded import LoadedModel
from lm.serving.access import Access
from lm.serving.listening import listen
from lm.serving.server import Server
from lm.serving.service import Service
from lm.tokenizer.bpe import byte_tokenizer
from tests.helpers import MODERN, make_engine

CONFIG = MODERN.model_copy(update={"context": 128})
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"


def random_model(chat_template=TEMPLATE):
    tokenizer = byte_tokenizer().with_metadata(chat_template=chat_template)
    return LoadedModel("toy", make_engine(CONFIG, tokenizer=tokenizer))


@dataclass
class Served:
    service: Service
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def client(self):
        return client_of(self.url)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def send(self, path, body=None, headers={}, method=None):  # noqa: B006
        """The status, and the answer's JSON if it is that."""
        connection = self.connect()
        data = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        response = connection.getresponse()
        text = response.read()
        connection.close()
        is_json = response.headers["Content-Type"] == "application/json"
        return response.status, json.loads(text) if is_json else text.decode()


def client_of(url, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)  # and so through no proxy
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=direct)


@contextmanager
def serving(model, key=None, is_local=True, **sizes):
    """It always listens on loopback, though it may act as if it did not."""
    service = Service(model, [model.name], **sizes)
    listening = listen("127.0.0.1", 0, key)
    server = Server(service, Access(is_local, key))
    thread = threading.Thread(target=server.run, args=([listening.socket],), daemon=True)
    port = listening.socket.getsockname()[1]
    thread.start()
    try:
        yield Served(service, port)
    finally:
        server.should_exit = server.force_exit = True
        thread.join()
        service.close()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(0.005)
