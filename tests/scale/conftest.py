import os
import re
import uuid

import pytest

from bench import object_store
from lm.data.workers import rounds
from lm.data.workers.task import TaskStep
from tests.network.conftest import remote  # noqa: F401


@pytest.fixture(scope="session", autouse=True)
def cut_off():
    if not object_store.is_cut_off():
        pytest.skip("needs a network namespace with no way out: make test-scale")


@pytest.fixture(scope="session")
def own_ports():
    """pytest's workers share the namespace, so each has a hundred of its own."""
    return 9300 + 100 * int(re.sub(r"\D", "", os.environ.get("PYTEST_XDIST_WORKER", "0")))


@pytest.fixture(scope="session")
def s3_server(cut_off, tmp_path_factory, own_ports):
    with object_store.s3_server(tmp_path_factory.mktemp("s3") / "data", own_ports) as gate:
        yield gate


@pytest.fixture
def gate(s3_server):
    yield s3_server
    s3_server.is_open, s3_server.on_request = True, lambda line: None


@pytest.fixture
def bucket(gate):
    """The address of an empty folder in a real S3 server."""
    return f"s3://{object_store.BUCKET}/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def in_process(monkeypatch):
    """Tasks run here, the last first, for tests of what they compute. It lists those that ran."""
    ran = []

    def run(self, this, activity, check):
        reports = self._work / "reports" / this.name
        step = TaskStep(this.stage, this.left, reports, beat=60)
        for rank in reversed(range(len(step.tasks))):
            ran.append((this.stage.doing, step.tasks[rank]))
            step(None, rank, len(step.tasks))
        this.look(reports)
        check(this.results)

    monkeypatch.setattr(rounds.Rounds, "_run", run)
    return ran
