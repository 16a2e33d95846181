"""The continuous problem behind a solved system, which can be assembled on other spaces."""
