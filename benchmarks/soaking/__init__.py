"""The parts of the soak: the cluster, its traffic, its faults and the final audit."""
