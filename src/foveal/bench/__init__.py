"""`foveal bench`: standard workloads, timed on foveal and on its peers in one run."""
