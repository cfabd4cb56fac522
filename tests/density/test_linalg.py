"""Limiting BLAS to one thread."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import threadpoolctl
from threadpoolctl import threadpool_info, threadpool_limits

from pymc_nnbm.density import linalg
from pymc_nnbm.density.linalg import limit_blas_threads

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def get_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def run_in_fork(function):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(function()), daemon=True)
    process.start()
    sender.close()
    assert receiver.poll(timeout=30)
    result = receiver.recv()
    process.join()
    return result


def overlap_on_two_threads(get_counts):
    """Return each thread's counts while it holds the limit, and after both have released it."""
    with ThreadPoolExecutor(1) as pool:
        with limit_blas_threads():
            pool.submit(limit_blas_threads().__enter__).result()
            inside = get_counts()
        other_inside = pool.submit(get_counts).result()
        pool.submit(limit_blas_threads().__exit__, None, None, None).result()
        return [inside, other_inside, get_counts(), pool.submit(get_counts).result()]


def record_counts(get_counts):
    with limit_blas_threads():
        inside = get_counts()
    return [inside, get_counts()]


@pytest.fixture
def mock_mkl(monkeypatch):
    """A library that keeps a count for each thread, and may not be set after a fork."""
    state, parent_id = threading.local(), os.getpid()

    def set_count(count):
        assert os.getpid() == parent_id
        state.count = count

    library = SimpleNamespace(
        internal_api="mkl",
        get_num_threads=lambda: getattr(state, "count", 4),
        set_num_threads=set_count,
    )
    controller = SimpleNamespace(select=lambda user_api: SimpleNamespace(lib_controllers=[library]))
    monkeypatch.setattr(linalg, "ThreadpoolController", lambda: controller)
    linalg._find_libraries.cache_clear()
    yield library
    linalg._find_libraries.cache_clear()


def test_overlapping_callers_restore_the_number_of_threads():
    with threadpool_limits(2, "blas"):
        first, second = limit_blas_threads(), limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert get_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert get_thread_counts() == {2}


def test_the_last_thread_to_exit_restores_the_count():
    with threadpool_limits(2, "blas"):
        assert overlap_on_two_threads(get_thread_counts) == [{1}, {1}, {2}, {2}]


def test_the_limit_applies_on_any_thread():
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(record_counts, get_thread_counts).result() == [{1}, {2}]


def test_each_thread_restores_a_thread_local_count(mock_mkl):
    assert overlap_on_two_threads(mock_mkl.get_num_threads) == [1, 1, 4, 4]


@needs_fork
def test_a_forked_child_is_limited_without_threadpoolctl(monkeypatch):
    with threadpool_limits(2, "blas"), monkeypatch.context() as patch:
        record_counts(get_thread_counts)
        patch.setattr(threadpoolctl.OpenBLASController, "set_num_threads", None)
        assert run_in_fork(lambda: record_counts(get_thread_counts))[0] == {1}
        assert get_thread_counts() == {2}


@needs_fork
def test_a_forked_child_inherits_the_limit_of_an_unsafe_library(mock_mkl):
    assert record_counts(mock_mkl.get_num_threads) == [1, 4]
    assert run_in_fork(lambda: record_counts(mock_mkl.get_num_threads)) == [1, 1]
    assert mock_mkl.get_num_threads() == 4
