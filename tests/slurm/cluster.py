"""A real Slurm with one node, in a network namespace of its own. It shares no file or socket with any other Slurm."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "scontrol", "unshare", "nsenter", "ip", "curl")
HANG_SECONDS = 900

_CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=300
MessageTimeout=60
MinJobAge=86400
NodeName={host} NodeAddr=127.0.0.1 CPUs=32 RealMemory=256000 Gres=gpu:3
PartitionName=main Nodes=ALL Default=YES GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Cluster:
    def __init__(self, folder, namespace, environment):
        self.folder, self.environment = folder, environment
        self.enter = ["nsenter", f"--net=/proc/{namespace}/ns/net"]

    def run(self, *command, check=True):
        done = subprocess.run(
            [*self.enter, *map(str, command)], env=self.environment, cwd=self.folder, capture_output=True, text=True
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def job(self, number):
        """What scontrol knows of a job, such as `JobState` and `Restarts`."""
        words = self.run("scontrol", "--oneliner", "show", "job", number).stdout.split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def queue(self):
        return self.run("squeue", "--noheader", "--format=%i").stdout.split()


def wait_for(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the cluster hangs"
        time.sleep(0.2)


def _stop(process):
    """Job steps detach themselves from slurmd, so the jobs are cancelled before this."""
    process.terminate()
    process.wait()


@contextmanager
def one_node():
    with ExitStack() as stack:
        # Not under pytest's folders: a socket's path is short, and munged wants one that all may search.
        folder = Path(tempfile.mkdtemp(prefix="slurm-"))
        stack.callback(shutil.rmtree, folder)
        folder.chmod(0o755)
        for name in ("state", "spool"):
            (folder / name).mkdir()
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        (folder / "slurm.conf").write_text(
            _CONFIGURATION.format(host=socket.gethostname().split(".")[0], folder=folder)
        )
        for number in range(3):
            os.mkfifo(folder / f"gpu{number}")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-2] Flags=no_gpu_env\n")
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("SLURM", "SBATCH"))} | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "GLOO_SOCKET_IFNAME": "lo",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        }

        # Without a second address, the C library resolves no name at all.
        network = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo ready && exec cat"
        holder = stack.enter_context(
            subprocess.Popen(["unshare", "--net", "sh", "-c", network], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert holder.stdout.readline() == b"ready\n"
        cluster, daemons = Cluster(folder, holder.pid, environment), {}

        def start(*command):
            log = folder / f"{command[0]}.log"
            with log.open("w") as file:
                daemons[log] = subprocess.Popen([*cluster.enter, *command], env=environment, stdout=file, stderr=file)
            stack.callback(_stop, daemons[log])

        def alive():
            for log, daemon in daemons.items():
                assert daemon.poll() is None, log.read_text()
            return True

        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()))
        wait_for(lambda: alive() and (folder / "munge.socket").exists())
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_for(lambda: alive() and "idle" in cluster.run("sinfo", "--format=%t", check=False).stdout.split())
        try:
            yield cluster
        finally:
            if jobs := cluster.queue():
                cluster.run("scancel", "--signal=KILL", *jobs, check=False)
                wait_for(lambda: not cluster.queue())
