"""Giving a silent finding its stage, its line and its side. Nothing here runs unless a check has failed."""
