"""The edge between Covey and an environment: finding it, translating it, stepping it."""
