"""Plain data that all parts share: findings, settings and the facts about a job. It does no I/O."""
