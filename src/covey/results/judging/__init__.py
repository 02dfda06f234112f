"""Playing episodes outside training: to inspect, evaluate, film or record."""
