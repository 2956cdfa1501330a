"""Sharing a store through `remote`: results, lineage, the ledger and revocations."""
