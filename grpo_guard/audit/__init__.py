"""Which rollouts a person should read, and why."""
