"""Loops in threads, against NumPy's serial functions and against one thread."""

import multiprocessing
import subprocess
import sys
import threading

import numpy as np
import pytest
import skfem
from skfem.models import laplace
from threadpoolctl import threadpool_info, threadpool_limits

import gpfem
from gpfem.linalg import chunks, scatter, threads
from gpfem.testing.domains import create_lshape, perturb_vertices


@pytest.fixture(autouse=True)
def use_three_threads(monkeypatch):
    monkeypatch.setattr(threads, "get_thread_count", lambda: 3)


@pytest.fixture
def use_small_tiles(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_SIZE", 2048)


def get_blas_counts():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def test_threads_keep_the_order_of_results_and_numpys_error_state():
    assert threads.map_in_threads(abs, range(-9, 0)) == list(range(9, 0, -1))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        threads.map_in_threads(np.log, [1.0, 0.0])


def test_a_nested_loop_stays_in_its_thread():
    def get_inner_threads(_):
        return set(threads.map_in_threads(lambda _: threading.get_ident(), range(6)))

    groups = threads.map_in_threads(get_inner_threads, range(3))
    assert [len(group) for group in groups] == [1, 1, 1]
    assert groups[0] != groups[1]


def test_the_blas_limit_lasts_until_the_last_caller_leaves():
    with threadpool_limits(2):
        first, second = threads.limit_blas_threads(), threads.limit_blas_threads()
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None)
        assert min(get_blas_counts()) == 1
        second.__exit__(None, None, None)
        assert 1 not in get_blas_counts()
        with pytest.raises(ZeroDivisionError):
            threads.map_in_threads(lambda x: 1 / x, [1, 0])
        assert 1 not in get_blas_counts()


def test_an_idle_task_is_stopped_even_if_the_function_fails():
    has_started, states = threading.Event(), []

    def wait_for_stop(should_stop):
        states.append(should_stop())
        has_started.set()
        while not should_stop():
            pass
        states.append(True)

    with pytest.raises(ZeroDivisionError):
        threads.run_with_idle_task(lambda: has_started.wait(10) / 0, wait_for_stop)
    assert states == [False, True]


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_process_gets_threads_of_its_own():
    assert threads.map_in_threads(abs, range(-3, 0)) == [3, 2, 1]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        result = pool.apply_async(threads.map_in_threads, (abs, range(-3, 0)))
        assert result.get(timeout=20) == [3, 2, 1]


@pytest.mark.slow
def test_loops_run_while_the_interpreter_exits():
    code = """
import atexit
from gpfem.linalg import threads
threads.get_thread_count = lambda: 2
atexit.register(lambda: print(threads.map_in_threads(abs, [-1, -2])))
atexit.register(lambda: print(threads.run_with_idle_task(int, id)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0\n[1, 2]\n"


@pytest.mark.usefixtures("use_small_tiles")
@pytest.mark.parametrize("count", [0, 1, 5000])
def test_gathers_and_scatters_equal_numpys(count):
    rng = np.random.default_rng(count)
    index, values = rng.integers(300, size=(3, count), dtype="i4"), rng.normal(size=(3, count))
    expected = np.bincount(index.ravel(), values.ravel(), 300)
    np.testing.assert_allclose(scatter.sum_by_index(index, 1j * values, 300), 1j * expected)
    table, mask = rng.normal(size=(2, 300)), rng.random(300) < 0.1
    assert np.array_equal(scatter.take_columns(table, index), table[:, index])
    assert np.array_equal(scatter.find_touching_cells(index, mask), mask[index].any(axis=0))
    distinct, inverse = scatter.find_distinct(index, 300)
    assert np.array_equal(np.sort(distinct), np.unique(index))
    assert np.array_equal(distinct[inverse], index)


@pytest.mark.usefixtures("use_small_tiles")
def test_a_nested_sum_is_rounded_as_a_threaded_one():
    """Whether a sum is prepared during the factorisation depends on timing."""
    values = np.random.default_rng(0).normal(size=20_000)

    def compute_sums(_):
        return scatter.sum_by_index(np.arange(len(values)) % 50, values, 50)

    assert np.array_equal(threads.map_in_threads(compute_sums, range(2))[0], compute_sums(None))


@pytest.mark.slow
def test_the_bars_depend_on_neither_threads_nor_tiles(monkeypatch):
    mesh = perturb_vertices(create_lshape(48), 0.008)
    load = skfem.LinearForm(lambda v, w: np.exp(w.x[0] - w.x[1]) * v)

    def compute_std():
        basis = skfem.Basis(mesh, skfem.ElementTriP1())
        arguments = skfem.condense(
            laplace.assemble(basis), load.assemble(basis), D=basis.get_dofs()
        )
        return gpfem.solve(*arguments, basis=basis).posterior.std()

    with monkeypatch.context() as patch:
        patch.setattr(chunks, "_TILES_PER_CHUNK", 10**4)
        patch.setattr(chunks, "_MIN_TILE_LENGTH", 16)
        threaded = compute_std()
        assert np.array_equal(compute_std(), threaded)
    monkeypatch.setattr(threads, "get_thread_count", lambda: 1)
    np.testing.assert_allclose(threaded, compute_std(), rtol=1e-5, atol=1e-14)
