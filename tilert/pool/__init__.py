"""Worker processes, the messages to them, and recovery when one dies."""
