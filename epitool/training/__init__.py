"""Plans, fit tasks, executors and runs."""
