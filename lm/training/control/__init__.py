"""What happens between steps: stopping on a signal, saving, validating, stopping early."""
