"""What tells operators and trainers of a server's work: history, the webhook, metrics and logs."""
