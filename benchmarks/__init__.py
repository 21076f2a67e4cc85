"""Speed and memory benchmarks against peer libraries. Run `python -m benchmarks` in a checkout.

`torch_*`, `openvino_workloads`, `pysodmetrics_worker` and the modules that they import run in the peers' environment
(requirements-peers.txt), so they must not import vsd_jax or its dependencies.
"""
