"""Holding a user's command to the plainest run that equals it, which is made by replaying its recording."""
