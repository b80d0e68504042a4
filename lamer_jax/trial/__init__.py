"""What happens between attempts: the built-in schedules and memory rules."""
