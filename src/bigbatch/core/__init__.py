"""Types shared by every other package: tasks, recipes, losses, batches, records and errors."""
