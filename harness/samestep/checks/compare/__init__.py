"""Holding a run to the plainest run that equals it, which is made by replaying its recording."""
