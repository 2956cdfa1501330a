"""The process that answers requests on a target, and the protocol that it speaks."""
