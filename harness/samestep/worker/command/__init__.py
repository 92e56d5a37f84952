"""The code that runs inside every Python process of a user's command."""
