"""A real Slurm of one node, on a host of the test cluster."""

import os
import shutil

import launching
from hosts import wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")


def is_installed():
    return all(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in PROGRAMS)


class Slurm:
    """Its daemons end with the host."""

    def __init__(self, host, folder):
        self._host = host
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf"), "OMP_NUM_THREADS": ""}
        self.cpus = len(os.sched_getaffinity(0))
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": host.name,
            "SlurmUser": "root",
            "StateSaveLocation": "/run/slurm-state",
            "SlurmdSpoolDir": "/run/slurm-spool",
            "SlurmctldLogFile": folder / "slurmctld.log",
            "SlurmdLogFile": folder / "slurmd.log",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/affinity",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SlurmdParameters": "config_overrides",
            # A requeued job waits until its old credential has expired.
            "AuthInfo": "cred_expire=5",
            "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
            "MailProg": "/bin/true",
            "NodeName": f"{host.name} CPUs={self.cpus} State=IDLE",
            "PartitionName": "all Nodes=ALL Default=YES OverSubscribe=FORCE",
        }
        (folder / "slurm.conf").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        script = """
            mkdir /run/munge /run/slurm-state /run/slurm-spool
            /usr/sbin/mungekey --keyfile /run/munge/key
            /usr/sbin/munged --force --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed
            /usr/sbin/slurmctld && /usr/sbin/slurmd"""
        self.run("bash", "-ec", script)
        wait_until(lambda: "idle" in self.run("sinfo"), seconds=60)

    def run(self, *command):
        result = launching.finish(self._host.start(command, **self.variables), 300)
        assert result.returncode == 0, result.stdout
        return result.stdout
