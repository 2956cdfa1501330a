"""Start-up work that a test process does once, where the product does it for each command or job."""
