"""What a call does to its process: threads, fork, signals, floating-point mode and memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference import assert_same_bits
from scaffold import chain, conv, machine, noise, run_python, squeeze_excite

import rowband as rb


@pytest.mark.parametrize("net", [conv(3, 16), chain(32), squeeze_excite()])
def test_the_same_bits_for_any_thread_count_and_batch(net):
    x, eager = noise(3, 3, 61, 83), rb.Costs(wake=0, barrier=0, step=0, repartition_byte=0)
    expected = np.stack([net(image, threads=1) for image in x])
    for threads in (2, 3, 7):
        plan = net.plan(x.shape, machine=machine(cores=threads), costs=eager)
        assert plan.threads > 1
        assert_same_bits(net(x, plan=plan, out=np.full_like(expected, np.nan)), expected)


def test_callers_on_many_threads_share_a_new_model():
    images = [noise(3, 40 + i % 5, 90) for i in range(60)]
    expected, net = [chain(32)(x) for x in images[:5]], chain(32)
    with ThreadPoolExecutor(6) as pool:
        for i, y in enumerate(pool.map(net, images)):
            assert_same_bits(y, expected[i % 5])


@pytest.mark.parametrize(("cores", "workers"), [(4, 2), (3, 1)])
def test_a_second_caller_gets_a_worker_if_there_is_a_core_for_it(cores, workers):
    code = """
        import os, sys
        from concurrent.futures import ThreadPoolExecutor
        from rowband.engine import _pool

        net, x, counts = chain(32), noise(2, 3, 700, 900), []
        plan, expected = net.plan(x.shape, machine=machine(cores=2)), net(x, threads=1)
        assert not plan.to_dict()["stages"][0]["shared_bands"]
        _pool.use_cores(int(sys.argv[1]))

        def call_meanwhile(done, total):
            if not counts and 0 < done < total:
                assert np.array_equal(other.submit(net, x, plan=plan).result(), expected)
                counts.append(thread_count() - before)

        before = thread_count()
        with ThreadPoolExecutor(1) as other:
            assert np.array_equal(net(x, plan=plan, progress=call_meanwhile), expected)
        print(counts[0] - 1)
    """
    assert int(run_python(code, cores, OPENBLAS_NUM_THREADS="1")) == workers


def test_a_progress_function_may_call_the_model():
    net, x, inner = chain(), noise(3, 300, 300), []
    y = net(x, progress=lambda *_: inner.append(net(x)))
    assert_same_bits(inner[0], y)


@pytest.mark.forks
def test_children_forked_during_calls_finish_with_the_same_bits():
    run_python("""
        import os, signal, threading, warnings
        warnings.simplefilter("ignore")
        layer, x = conv(32, 32), noise(1, 32, 96, 96)
        plan = layer.plan(x.shape, machine=machine(cores=4))
        expected, stop = layer(x, plan=plan), threading.Event()
        assert plan.threads > 1

        def keep_busy():
            while not stop.is_set():
                layer(x, plan=plan)

        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(30):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(int(not np.array_equal(layer(x, plan=plan), expected)))
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
    """)


def test_threads_start_lazily_and_sleep_when_idle():
    run_python(
        """
        import time
        others = thread_count() - 1
        count = lambda: thread_count() - others
        layer, x = conv(64, 64), noise(64, 100, 100)
        layer(x, threads=1)
        assert count() == 1
        plan = layer.plan(x.shape, machine=machine(cores=4))
        layer(x, plan=plan)
        assert count() == plan.threads == 4
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - before < 0.05
        """,
        OPENBLAS_NUM_THREADS="1",
    )


def test_the_environment_sets_the_default_threads():
    code = "print(conv(64, 64).plan((64, 300, 300)).threads)"
    assert run_python(code, ROWBAND_NUM_THREADS="1", OMP_NUM_THREADS="2").strip() == "1"
    assert run_python(code, OMP_NUM_THREADS="1").strip() == "1"


def test_denormals_are_flushed_inside_a_call_and_nowhere_else():
    def survives(*_):
        checks.append(np.float32(1e-40) * np.float32(1) != 0)

    def failing(values):
        survives()
        return values if values.size < 10 else 1 / 0

    checks, x = [], noise(32, 28, 28)
    assert not rb.conv2d(x, noise(32, 32, 3, 3) * 1e-40).any()
    survives()
    conv(32, 32)(x, progress=survives)
    with pytest.raises(ZeroDivisionError):
        conv(32, 32, activation=failing)(x)
    survives()
    assert len(checks) >= 5
    assert all(checks)


@pytest.mark.parametrize(
    "split", ["machine(cores=1)", "machine(cores=2), costs=rb.Costs(barrier=1)"]
)
def test_ctrl_c_stops_a_long_run_and_leaves_the_model_usable(split):
    run_python(f"""
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        net, small = chain(64, 17, ends=1), noise(1, 40, 40)
        expected, x = net(small), np.broadcast_to(np.float32(1), (1, 9000, 9000))
        out = np.zeros(x.shape, np.float32)
        plan = net.plan(x.shape, machine={split})
        threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
        try:
            net(x, plan=plan, out=out)
        except KeyboardInterrupt:
            assert np.count_nonzero(out) < out.size / 5
        else:
            raise SystemExit("not interrupted")
        assert np.array_equal(net(small), expected)
    """)


@pytest.mark.resident
def test_memory_levels_off_over_many_shapes():
    run_python("""
        layer, x, rng = conv(16, 16), noise(16, 200, 200), np.random.default_rng(0)

        def calls(count):
            for height, width in rng.integers(20, 201, (count, 2)):
                layer(x[:, :height, :width])

        before = resident_bytes()
        calls(300)
        assert peak_growth(lambda: calls(700)) < 10 << 20
        assert resident_bytes() - before < 40 << 20
    """)


@pytest.mark.resident
@pytest.mark.parametrize(
    ("net", "limit"),
    [
        ("chain(64, 8)", "6MiB"),
        ("unet(3)", "4MiB"),
        ("squeeze_excite()", "16MiB"),
        ("squeeze_excite()", "1GiB"),
    ],
)
def test_growth_stays_within_the_promise(net, limit):
    run_python(f"""
        net, x = {net}, noise(1, 3, 800, 1200)
        plan = net.plan(x.shape, memory_limit={limit!r})
        out = np.ones(plan.output_shape, np.float32)
        grown = peak_growth(lambda: net(x, memory_limit={limit!r}, out=out))
        assert grown <= 1.1 * plan.workspace_bytes + plan.weight_bytes + (4 << 20), grown
        assert plan.layer_by_layer_bytes > 64 << 20
    """)


@pytest.mark.resident
@pytest.mark.parametrize("channels", [range(3, 9), range(8, 2, -1), [7, 1, 6, 2, 5, 3]])
def test_what_the_parts_of_a_model_free_does_not_add_up(channels):
    run_python(f"""
        from drafting import Draft
        draft, x = Draft(), noise(1, 2, 1000, 1000)
        y, inputs = draft.input(x), 2
        for outputs in {list(channels)}:
            (y,) = draft.known("Conv", [y, noise(outputs, inputs, 1, 1)], [None])
            (y,) = draft.known("Slice", [y, [-1], [-2000], [3], [-1]], [None])
            (y,) = draft.known("Sign", [y], [None])
            inputs = outputs
        model = draft.load(y)
        plan = model.plan(x.shape)
        for _ in range(2):
            grown = peak_growth(lambda: model(x))
            assert grown <= 1.1 * plan.workspace_bytes + plan.output_bytes + (4 << 20), grown
    """)


@pytest.mark.resident
def test_making_room_keeps_only_the_spares_that_are_wanted_or_fit():
    run_python("""
        from rowband._calls.allocation import make_room, new_result
        from rowband.engine._memory import workspaces

        def held_after(*room):
            rb.release_memory()
            before = resident_bytes()
            np.frombuffer(workspaces.take(32 << 20), np.uint8).fill(1)
            for size in (16 << 20, 8 << 20):
                new_result((size // 4,), size).fill(1)
            make_room(*room)
            return round((resident_bytes() - before) / (8 << 20)) * 8

        assert held_after(64 << 20, [], 0) == 56
        assert held_after(0, [], 0) == 0
        assert held_after(0, [16 << 20], 32 << 20) == 48
        assert held_after(9 << 20, [], 1 << 20) == 8
    """)


def test_results_keep_their_values_while_memory_is_reused():
    layer = conv(3, 16)
    results = [layer(noise(3, 100, 100, seed=seed))[1:] for seed in range(8)]
    rb.release_memory()
    for seed, y in enumerate(results):
        assert_same_bits(y, layer(noise(3, 100, 100, seed=seed))[1:])


@pytest.mark.forks
@pytest.mark.parametrize(
    "call", ["conv(256, 256)(image)", "Net('lstm', 512, 512).build()(row)", "matmul(row, weight)"]
)
def test_a_child_forked_while_weights_are_being_packed_can_pack_its_own(call):
    run_python(f"""
        import os, signal, threading, time, warnings
        from recurrent_reference import Net
        from rowband._graph.matrices import matmul
        warnings.simplefilter("ignore")
        image, row, weight = noise(256, 4, 4), noise(1, 512), noise(512, 4096)

        def keep_packing():
            while True:
                {call}

        {call}
        threading.Thread(target=keep_packing, daemon=True).start()
        for _ in range(12):
            time.sleep(0.007)
            if (child := os.fork()) == 0:
                signal.alarm(60)
                {call}
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        os._exit(0)
    """)
