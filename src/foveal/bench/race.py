from foveal.bench.runner import run_workloads

race = run_workloads
