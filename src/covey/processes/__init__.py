"""Worker processes, and how they are talked to. Nothing here knows what they work on."""
