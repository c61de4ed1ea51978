"""The worker side of the usage checks. Each check runs in a process of its own."""
