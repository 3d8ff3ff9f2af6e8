"""How a host's CPUs are divided among its ranks."""

import pytest

from dstrainer.distributed.cpu_affinity import Allowance, cpu_quotas, divide, numa_nodes

ALL = frozenset(range(96))
SOCKETS = {0: frozenset(range(48)), 1: frozenset(range(48, 96))}


def threads(ranks, nodes=SOCKETS):
    return [divide(ranks, rank, nodes)[1] for rank in range(len(ranks))]


def nodes_of(ranks):
    chosen = (divide(ranks, rank, SOCKETS)[0] for rank in range(len(ranks)))
    return [next((node for node, cpus in SOCKETS.items() if cpus == each), None) for each in chosen]


def test_tasks_that_srun_has_bound_keep_all_their_cpus():
    ranks = [Allowance("a", frozenset(range(12 * task, 12 * task + 12))) for task in range(8)]
    assert [divide(ranks, rank, SOCKETS) for rank in range(8)] == [(each.cpus, 12) for each in ranks]


def test_ranks_share_what_they_have_in_common_on_their_own_host():
    assert threads([Allowance("a", ALL)] * 3 + [Allowance("b", ALL)]) == [32, 32, 32, 96]
    assert threads([Allowance("a", SOCKETS[socket]) for socket in (0, 0, 0, 1)]) == [16, 16, 16, 48]
    assert threads([Allowance("a", frozenset({0}))] * 4) == [1] * 4


def test_a_quota_is_shared_by_the_ranks_under_it():
    assert threads([Allowance("a", ALL, {"/pod": 20.0})] * 4) == [5] * 4
    assert threads([Allowance("a", ALL, {"/job": 20.0, f"/job/{task}": 2.5}) for task in range(2)]) == [2, 2]


@pytest.mark.parametrize(
    ("device_nodes", "bound_to"),
    [
        ([None] * 4, [0, 0, 1, 1]),
        ([1, 0, 0, 1], [1, 0, 0, 1]),
        # Half of the CPUs would be idle.
        ([0, 0], [None, None]),
        ([0], [None]),
        ([None] * 3, [None] * 3),
    ],
)
def test_ranks_are_bound_to_the_numa_node_of_their_gpu(device_nodes, bound_to):
    ranks = [Allowance("a", ALL, device_node=node) for node in device_nodes]
    assert nodes_of(ranks) == bound_to
    assert threads(ranks) == [96 // len(ranks)] * len(ranks)


@pytest.mark.parametrize(
    ("group", "mount", "unlimited", "limited"),
    [
        ("0::/job/step", "cgroup2 cgroup2 rw", {"cpu.max": "max 100000"}, {"cpu.max": "250000 100000"}),
        (
            "4:cpu,cpuacct:/job/step",
            "cgroup x rw,cpu,cpuacct",
            {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"},
            {"cpu.cfs_quota_us": "250000", "cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_the_quota_of_an_enclosing_cgroup_is_found(tmp_path, group, mount, unlimited, limited):
    (tmp_path / "self").mkdir()
    (tmp_path / "groups/job/step").mkdir(parents=True)
    (tmp_path / "self/cgroup").write_text(f"{group}\n")
    (tmp_path / "self/mountinfo").write_text(f"1 2 0:3 / {tmp_path}/groups rw - {mount}\n")
    for folder, files in (("job/step", unlimited), ("job", limited)):
        for name, text in files.items():
            (tmp_path / "groups" / folder / name).write_text(f"{text}\n")
    assert cpu_quotas(tmp_path) == {f"{tmp_path}/groups/job": 2.5}


def test_numa_nodes_are_read_as_linux_lists_them(tmp_path):
    for name in ("node0/cpu0", "node0/cpu12", "node0/cpulist", "node1/cpu1", "node2/memory7", "online"):
        (tmp_path / name).mkdir(parents=True)
    assert numa_nodes(tmp_path) == {0: {0, 12}, 1: {1}, 2: set()}
