"""Triton's own autotuner, around a kernel that stands in for a compiled one."""

import time

import plain_kernels as plain
import pytest

import radiance_oracle as ro

triton = pytest.importorskip("triton")

OPTIONS = {"device": "cpu", "cases": 60, "workers": 1, "far_offsets": False, "shrink": False, "where": "rows<=64"}


def tuned(wrong=None, seconds=0.0):
    """Configuration 0 is the fastest, and the odd ones cannot be launched."""

    class Compiled:
        arg_names = ("call", "channels")
        fn = staticmethod(tuned)

        def run(self, call, channels, number, **_):
            print(f"launch {number}")
            if number % 2:
                raise triton.OutOfResources(2, 1, "shared memory")
            call.out.copy_(plain.l2norm(call) * (2 if number == wrong else 1))
            self.last = number

    def bench(launch, quantiles):
        launch()
        time.sleep(seconds)
        return [kernel.fn.last] * 3

    configs = [triton.Config({"number": number}) for number in range(6)]
    kernel = triton.autotune(configs, key=["channels"], do_bench=bench)(Compiled())
    return lambda call: kernel.run(call, call.x.shape[1])


def test_a_quick_tuner_is_left_alone():
    report = ro.assert_correct("l2norm", tuned(wrong=4), **OPTIONS)
    assert "RADIANCE_TUNE" not in str(report)


@pytest.mark.filterwarnings("ignore::radiance_oracle.NotCheckedWarning")
def test_a_slow_tuner_tunes_once_and_then_spreads_its_configurations_over_the_shapes(capfd):
    report = ro.assert_correct("l2norm", tuned(seconds=0.8), launch="eager", **OPTIONS)
    assert "RADIANCE_TUNE" in str(report)
    assert capfd.readouterr().out.count("launch") < 3 * 60
    assert ro.run("l2norm", tuned(wrong=4, seconds=0.8), **OPTIONS).failures


def test_a_failure_under_an_untimed_configuration_can_be_repeated(monkeypatch):
    line = ro.run("l2norm", tuned(wrong=4, seconds=0.8), **OPTIONS).failures[0].case
    assert ro.run("l2norm", tuned(wrong=4), device="cpu", case=line).ok
    monkeypatch.setenv("RADIANCE_TUNE", "never")
    assert ro.run("l2norm", tuned(wrong=4), device="cpu", case=line, shrink=False).failures
    monkeypatch.setenv("RADIANCE_TUNE", "no")
    with pytest.raises(ro.InputError, match="always, never or unset"):
        ro.run("l2norm", tuned(), device="cpu")
