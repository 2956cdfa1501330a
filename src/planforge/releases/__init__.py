"""Releases: choosing, gating and publishing them, and the ledger of where they went."""
