"""Releasing the engine's lock for a wait."""

import signal
import threading
import time

import pytest

from numflow.runtime.host.unlocking import call_unlocked


def is_free(lock):
    outcome = []

    def attempt():
        outcome.append(lock.acquire(blocking=False))
        if outcome[0]:
            lock.release()

    thread = threading.Thread(target=attempt)
    thread.start()
    thread.join()
    return outcome[0]


def assert_held(lock, depth):
    for _ in range(depth):
        assert not is_free(lock)
        lock.release()
    assert is_free(lock)


@pytest.mark.parametrize("depth", [0, 1, 5])
def test_the_lock_is_free_during_the_call_and_held_as_deeply_after_an_error(depth):
    lock = threading.RLock()
    for _ in range(depth):
        lock.acquire()
    assert call_unlocked(lock, is_free, lock)
    with pytest.raises(KeyError):
        call_unlocked(lock, {}.pop, "absent")
    assert_held(lock, depth)


def test_ctrl_c_while_another_thread_has_the_lock_is_raised_once_the_lock_is_back():
    lock, has_lock, is_leaving = threading.RLock(), threading.Event(), threading.Event()

    def hold_and_interrupt():
        with lock:
            has_lock.set()
            is_leaving.wait()
            for _ in range(3):
                time.sleep(0.2)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)

    def wait():
        thread.start()
        has_lock.wait()
        is_leaving.set()

    thread = threading.Thread(target=hold_and_interrupt)
    lock.acquire()
    lock.acquire()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            call_unlocked(lock, wait)
    finally:
        thread.join()
        signal.signal(signal.SIGINT, handler)
    assert_held(lock, 2)
