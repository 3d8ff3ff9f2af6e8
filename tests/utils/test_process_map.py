import multiprocessing
import os
import signal
import time
from itertools import count, islice

import psutil

from dstrainer.utils.process_map import process_map


def test_results_come_in_order_and_items_are_not_read_far_ahead():
    items = count()
    results = process_map(lambda item: time.sleep(0.01 * (item % 3)) or item, items, workers=3)
    assert list(islice(results, 10)) == list(range(10))
    results.close()
    assert next(items) <= 10 + 2 * 3


def test_workers_end_with_a_killed_parent():
    context = multiprocessing.get_context("fork")
    workers = context.SimpleQueue()

    def parent():
        for _ in process_map(abs, count(), workers=2):
            workers.put([child.pid for child in multiprocessing.active_children()])
            os.kill(os.getpid(), signal.SIGKILL)

    process = context.Process(target=parent)
    process.start()
    pids = workers.get()
    assert len(pids) == 2

    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, pids))
    process.join()
