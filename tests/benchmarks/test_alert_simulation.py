from benchmarks import alert_simulation
from benchmarks.alert_evaluation import find_firing_alerts
from proftail.simulator.job import SlowDevice
from tests.support.requirements import require_program


def test_a_fault_fires_from_its_second_hour_and_not_on_the_host_it_was_forked_from():
    require_program("promtool")
    healthy = alert_simulation.SimulatedHost(alert_simulation.SCENARIOS[0].job, seed=0).run_until(4)
    faulty = healthy.fork_host().run_until(9, lambda hour: [SlowDevice(1, 1.08)] * (hour < 7))
    fired = find_firing_alerts({"healthy": healthy.run_until(9).scrapes, "faulty": faulty.scrapes}, 9)
    assert not fired["healthy"]
    ((alert, hours),) = fired["faulty"].items()
    assert (alert.name, alert.device) == ("NpuDeviceStraggler", "1")
    assert hours == {5, 6}
