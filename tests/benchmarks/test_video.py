from benchmarks.video import create_speedup_rows


def test_speedups_are_relative_to_the_faster_performance_hint():
    trial_seconds = {
        "OpenVINO f32, latency": [0.2],
        "OpenVINO f32, throughput": [0.1],
        "OpenVINO int8, latency": [0.04],
        "OpenVINO int8, throughput": [0.05],
        "shadow": [0.01, 0.02, 0.09],
    }
    assert create_speedup_rows(trial_seconds)[-1] == ["shadow", "20.0", "10.0-90.0", "5.00", "2.00"]
