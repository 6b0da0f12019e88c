from foveal.bench.runner import EngineProcess

Entrant = EngineProcess
