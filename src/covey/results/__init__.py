"""From a run to a result: evaluations, videos, reports and exported policies."""
