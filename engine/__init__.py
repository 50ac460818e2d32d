"""What both roles use: messages, blocks, scheduling, models and backends."""
