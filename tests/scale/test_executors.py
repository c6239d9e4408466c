"""The real executors: local processes, a Ray cluster of two nodes, and Slurm."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from bench.object_store import daemon, wait_until
from tests.helpers import ROOT, finish, start, write
from tests.network.stand_in import parquet
from tests.scale.corpora import page, prepare, write_corpus

# A table format whose reader can be held up, so that a test knows when to kill it.
PLUGIN = """
import json, os, pathlib, time
from lm import plugin

@plugin.table_format("rows")
def read(file):
    rows = [json.loads(line) for line in file.read().splitlines()]
    if "hold" in rows[0]:
        trap = pathlib.Path(rows[0]["hold"])
        with open(trap.with_name("readers"), "a") as readers:
            print(os.getpid(), file=readers)
        while trap.exists():
            time.sleep(0.02)
    if "fail" in rows[0]:
        raise KeyError("a slip in the plug-in")
    return rows

"""


def command(*options, out="store", source="corpus"):
    return start("lm", "prepare", source, "--tokenizer", "bytes", "--out", out, "--json", *options)


def fingerprint(process):
    return json.loads(finish(process)[0])["fingerprint"]


@pytest.fixture
def trap():
    """The corpus has a file that no task gets past while this exists."""
    write_corpus()
    write("held_up.py", PLUGIN)
    path = write("trap", "").absolute()
    write("corpus/002a.rows", json.dumps({"text": page("held"), "hold": str(path)}))
    yield path
    path.unlink(missing_ok=True)


def next_reader(count):
    def readers():
        return Path("readers").read_text().split() if Path("readers").exists() else []

    wait_until(lambda: len(readers()) >= count, "a task to reach the trap")
    return int(readers()[count - 1])


def is_alive(process):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def one_process():
    return fingerprint(command("--plugin", "held_up.py", out="alone"))


def test_a_killed_worker_is_replaced_and_a_killed_command_takes_its_workers_along(trap):
    write("random.py", "raise SystemExit('a file of the user was imported')")
    lm = [Path(sys.executable).with_name("lm"), "prepare", "corpus", "--tokenizer", "bytes"]
    first = subprocess.Popen(
        [*lm, "--out", "store", "--workers", "2", "--plugin", "held_up.py"], stderr=subprocess.PIPE
    )
    os.kill(next_reader(1), signal.SIGKILL)
    second_reader = next_reader(2)
    wait_until(lambda: len(list(Path().glob("store/*/*/read/done/*.json"))) == 5, "the other tasks")
    first.kill()
    assert b"trying 1 task again. Its worker was killed" in first.communicate()[1]
    wait_until(lambda: not is_alive(second_reader), "the worker to end", seconds=20)
    Path("random.py").unlink()
    trap.unlink()
    out, err = finish(command("--workers", 3, "--plugin", "held_up.py"))
    assert "Resuming, with 5 of 6 tasks of reading done." in err
    assert json.loads(out)["fingerprint"] == one_process()


def test_a_task_that_is_killed_each_time_stops_the_command_and_is_named(trap):
    process = command("--workers", 2, "--plugin", "held_up.py")
    for count in range(1, 6):
        os.kill(next_reader(count), signal.SIGKILL)
    assert "The task for corpus, files 4 to 5 failed 5 times" in finish(process, 2)[1]


def test_a_slip_in_a_tasks_code_reaches_the_terminal_with_its_file_and_line(trap):
    write("corpus/002a.rows", json.dumps({"text": "A row.", "fail": True}))
    err = finish(command("--workers", 2, "--plugin", "held_up.py"), 2)[1]
    assert "corpus/002a.rows" in err or 'held_up.py", line' in err
    assert "a slip in the plug-in" in err


def test_plain_prepare_imports_none_of_the_extra():
    code = "import sys, atexit, lm.cli; atexit.register(lambda: print(*sys.modules)); lm.cli.main()"
    arguments = ["prepare", write_corpus(), "--tokenizer", "bytes", "--out", "store"]
    out = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)
    assert "lm.data.prepare" in out.split()
    assert not {"datatrove", "ray", "s3fs", "gcsfs", "spacy"} & set(out.split())


RAY_HOST = "127.0.0.2"  # It is loopback too. Ray would swap 127.0.0.1 for an outer address.
RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token"}
RAY |= {"RAY_AUTH_TOKEN": "0123456789abcdef" * 4}


@pytest.fixture
def ray_cluster(gate, remote, monkeypatch, own_ports, tmp_path_factory):
    """Two nodes with one core each, which start in a folder of their own."""
    address = f"{RAY_HOST}:{own_ports + 10}"
    for name, value in (RAY | {"RAY_ADDRESS": address}).items():
        monkeypatch.setenv(name, value)
    folder = tmp_path_factory.mktemp("ray")
    node = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1"]
    node += [f"--node-ip-address={RAY_HOST}", "--disable-usage-stats", f"--memory={3 << 30}"]
    node += [f"--object-store-memory={100 << 20}", "--dashboard-agent-listen-port=0"]
    sockets = Path("/tmp", f"ray-{os.getpid()}")  # Their paths must be short.
    head = ["--head", f"--port={own_ports + 10}", "--include-dashboard=false"]
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, sockets, ignore_errors=True)
        roles = {"head": [*head, f"--temp-dir={sockets}"], "other": [f"--address={address}"]}
        for name, options in roles.items():
            log = folder / f"{name}.log"
            environment = {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", "NODE": name}
            stack.enter_context(daemon([*node, *options], log, environment))
            wait_until(lambda log=log: re.search("runtime started|Error", log.read_text()), "Ray")
            assert "runtime started" in log.read_text()
        yield sockets


def test_ray_makes_the_same_store_from_a_hub_set_into_a_bucket(ray_cluster, remote, bucket):
    rows = [[page(n % 90) for n in range(40 * shard, 40 * shard + 40)] for shard in range(3)]
    shards = {f"train-{n:05}-of-00003.parquet": parquet(texts) for n, texts in enumerate(rows)}
    remote.push("someone/web", shards)
    write("node.py", f"import os\nopen({str(Path.cwd())!r} + '/on-' + os.getenv('NODE', ''), 'w')")
    options = "--workers", 2, "--executor", "ray", "--plugin", "node.py"
    found = fingerprint(command(*options, source="hf:someone/web", out=bucket))
    assert found == prepare("hf:someone/web", out="alone").fingerprint
    assert Path("on-head").exists() and Path("on-other").exists()


def test_a_task_that_falls_silent_on_ray_is_done_again(ray_cluster, trap, monkeypatch):
    code = (
        "from lm.data.workers import rounds; rounds.SILENT_LOOKS = 8; import lm.cli; lm.cli.main()"
    )
    for name in ("000", "001", "004", "005"):
        Path(f"corpus/{name}.jsonl").unlink()
    arguments = ["prepare", "corpus", "--tokenizer", "bytes", "--out", "store", "--json"]
    arguments += ["--plugin", "held_up.py"]
    process = subprocess.Popen(
        [sys.executable, "-c", code, *arguments, "--workers", "2", "--executor", "ray"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    os.kill(next_reader(1), signal.SIGKILL)
    trap.unlink()
    out, err = finish(process)
    assert "Its worker was killed" in err and "tasks done" in err
    assert json.loads(out)["fingerprint"] == one_process()


SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="session")
def slurm_conf(tmp_path_factory):
    programs = {"PATH": os.environ["PATH"] + ":/usr/sbin"}
    if not shutil.which("slurmctld", path=programs["PATH"]):
        pytest.skip("needs Debian's slurmctld, slurmd, slurm-client and munge")
    # With 127.0.0.1 alone, the C library resolves no address for Slurm.
    adding = ["ip", "address", "replace", "127.0.0.2/8", "dev", "lo"]
    subprocess.run(adding, env=programs, check=True)
    folder = tmp_path_factory.mktemp("slurm")
    host = socket.gethostname().partition(".")[0]
    conf = write(folder / "slurm.conf", SLURM_CONF.format(host=host, folder=folder))
    write(folder / "key", os.urandom(128)).chmod(0o600)
    environment = programs | {"SLURM_CONF": str(conf)}
    munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge"]
    munge += [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "log", "seed")]
    with ExitStack() as stack:
        stack.enter_context(daemon(munge, folder / "munged.log", environment))
        wait_until((folder / "munge").exists, "munge")
        for program in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "node"]):
            stack.enter_context(daemon(program, folder / f"{program[0]}.log", environment))
        sinfo = lambda: subprocess.run(["sinfo"], env=environment, capture_output=True)  # noqa: E731
        wait_until(lambda: b"idle" in sinfo().stdout, f"Slurm, whose logs are in {folder}")
        yield str(conf)


@pytest.fixture
def slurm(slurm_conf, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm_conf)
    return "--workers", 2, "--executor", "slurm", "--plugin", "held_up.py"


def queue():
    return subprocess.check_output(["squeue", "--noheader", "--format=%l"], text=True).split()


@pytest.mark.slurm
def test_slurm_makes_the_same_store_through_kills(slurm, trap, monkeypatch):
    monkeypatch.setenv("SBATCH_TIMELIMIT", "7")
    out = "a store; $(touch ran) 100%j"
    first = command(*slurm, out=out)
    os.kill(next_reader(1), signal.SIGKILL)
    next_reader(2)
    assert queue() == ["7:00"]
    first.kill()
    assert "trying 1 task again" in first.communicate()[1]
    wait_until(lambda: not queue(), "the job to be cancelled", seconds=20)
    trap.unlink()
    assert fingerprint(command(*slurm, out=out)) == one_process()
    assert not list(Path().rglob("ran"))


@pytest.mark.slurm
def test_slurms_refusal_and_a_tasks_error_reach_the_terminal(slurm, trap, monkeypatch):
    shutil.rmtree("corpus")
    write("corpus/a.jsonl", '{"text": "Fine."}\n{"text": oops}\n')
    assert "corpus/a.jsonl, line 2" in finish(command(*slurm), 2)[1]
    monkeypatch.setenv("SBATCH_PARTITION", "nowhere")
    assert "invalid partition specified: nowhere" in finish(command(*slurm), 2)[1]
