"""From a run to a result: videos, reports and exported policies."""
