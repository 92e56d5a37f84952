"""The stand-in for NCCL, and the journal of collectives."""
